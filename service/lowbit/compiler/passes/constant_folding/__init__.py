"""Computes what depends on constants alone, and cleans up after exporters.

before: Conv(x, W) -> BatchNormalization        Reshape(x, Concat(constants))       Mul(x, 1)
after:  Conv(x, W', b')                         Reshape(x, constant)                x

Each rule must hold for every input that the model accepts, so it may rely only on constants and on what
``infer_shapes`` has proven. A rule edits one node, and returns whether it did.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from lowbit.compiler import normal_form
from lowbit.compiler.frontend.shapes import infer_shapes
from lowbit.compiler.graph import Builder, is_op, nodes
from lowbit.compiler.passes.constant_folding import control_flow, identities, layers, reshapes
from lowbit.compiler.passes.constant_folding.constants import SMALL_VALUES, fold_constants, fold_known_sizes
from lowbit.compiler.passes.constant_folding.repeats import merge_repeats

_MOST_ROUNDS = 8
_RULES = (*identities.RULES, *reshapes.RULES, *layers.RULES, *control_flow.RULES)


def run(model: ir.Model) -> None:
    for _ in range(_MOST_ROUNDS):
        facts, builder = infer_shapes(model), Builder(model)
        changed = fold_known_sizes(builder, facts)
        changed |= fold_constants(builder)
        for node in nodes(model):
            for op_types, rule in _RULES:
                if node.graph is not None and is_op(node, *op_types):
                    changed |= rule(builder.before(node), node, facts)
        common.IdentityEliminationPass()(model)
        common.DeduplicateInitializersPass(size_limit=SMALL_VALUES - 1)(model)
        normal_form.tidy(model)
        changed |= merge_repeats(model, facts)
        if not changed:
            break
    common.OutputFixPass()(model)
