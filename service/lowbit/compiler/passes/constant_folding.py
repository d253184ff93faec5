"""Computes what depends on constants alone, and cleans up after exporters, with onnxscript's rules.

before: Conv(x, W) -> BatchNormalization        Reshape(x, Concat(constants))       Mul(x, 1)
after:  Conv(x, W', b')                         Reshape(x, constant)                x

onnxscript's own ``optimize`` is not used: it takes any number near 0 or 1 for 0 or 1, and so drops an
epsilon of 1e-12. Nor is its rule for Flatten, which makes a Reshape that refuses an empty batch.
"""

import sys

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from lowbit.compiler.graph import constant, is_op, nodes

_SMALL_VALUES = 256
_ROUNDS = 2
_NEUTRAL = {"Add": (0, (1, 0)), "Sub": (0, (1,)), "Mul": (1, (1, 0)), "Div": (1, (1,))}
"""For each operator, the number that changes nothing, and the inputs at which it may stand."""
_RULES = rewriter.RewriteRuleSet(
    [
        rules.dropout_inference_rule,
        rules.cast_cast_rule,
        rules.cast_constant_of_shape_rule,
        rules.cast_constant_of_shape_without_value_rule,
        rules.collapse_slice_rule,
        rules.collapse_slice2_rule,
        rules.materialize_reshape_shape_rule,
        rules.successive_relu_rule,
        rules.no_op_cast_rule,
        rules.no_op_expand_rule,
        rules.no_op_transpose_rule,
        rules.no_op_static_scatter_nd_rule,
        rules.no_op_dynamic_scatter_nd_rule,
        rules.reshape_reshape_rule,
        rules.transpose_transpose_rule,
        rules.unsqueeze_unsqueeze_rule,
        rules.squeeze_reshape_1d_rule,
        rules.normalize_pad_format_conv_rule,
        rules.fuse_pad_into_conv_rule,
        rules.fuse_batchnorm_into_conv_rule,
        rules.fuse_batchnorm_into_conv_transpose_rule,
        rules.fuse_batchnorm_into_gemm_rule,
        rules.remove_optional_bias_from_conv_rule,
        rules.remove_optional_bias_from_gemm_rule,
    ]
)


def run(model: ir.Model) -> None:
    for _ in range(_ROUNDS):
        optimizer.fold_constants(
            model, onnx_shape_inference=True, input_size_limit=sys.maxsize, should_fold=_should_fold
        )
        _drop_neutral_arithmetic(model)
        rewriter.rewrite(model, _RULES)
    ir.passes.Sequential(
        common.IdentityEliminationPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _drop_neutral_arithmetic(model: ir.Model) -> None:
    for node in nodes(model):
        if not is_op(node, *_NEUTRAL):
            continue
        neutral, places = _NEUTRAL[node.op_type]
        for place in places:
            number = constant(node.inputs[place])
            if number is not None and number.ndim == 0 and number == neutral:
                node.op_type = "Identity"
                node.attributes.clear()
                node.replace_input_with(0, node.inputs[1 - place])
                node.resize_inputs(1)
                break


def _should_fold(node: ir.Node) -> bool | None:
    # The compiler sees through these itself. Folding them would copy a weight, and untie a tied one.
    if is_op(node, "Transpose", "Cast"):
        array = constant(node.inputs[0])
        if array is not None and array.dtype.kind == "f" and array.ndim > 1 and array.size >= _SMALL_VALUES:
            return False
    return None
