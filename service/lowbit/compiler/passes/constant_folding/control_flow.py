"""Rules for branches and sequences whose course is the same in every run.

before: If(true, then: f(x), else: g(x))    SequenceAt(SplitToSequence(x), 1)
after:  f(x)                                Split(x)[1]
"""

from typing import cast

import onnx_ir as ir

from lowbit.compiler.frontend.shapes import Facts
from lowbit.compiler.graph import (
    Builder,
    attribute,
    constant,
    operand,
    opset,
    optional_operand,
    producer,
    rewrite,
    scalar,
)

_FIRST_OPSET_WITH_AXES_AS_INPUTS = 13
_MOST_PARTS = 64


def _known_branch(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    condition = constant(operand(node, 0))
    if condition is None or node.graph is None:
        return False
    branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
    steps, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.remove(steps)
    node.graph.insert_before(node, steps)
    for old, new in zip(node.outputs, results, strict=True):
        builder.replace(old, builder.add("Identity", new))
    return True


def _split(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    x, axis, given = operand(node, 0), attribute(node, "axis", 0), optional_operand(node, 1)
    length, split = x.shape[axis] if x.shape else None, constant(given)
    if opset(builder.model) < _FIRST_OPSET_WITH_AXES_AS_INPUTS or (given and split is None):
        return False
    if split is not None and split.ndim:
        sizes = split.tolist()
    elif isinstance(length, int) and (step := 1 if split is None else int(split)) > 0:
        sizes = [min(step, length - start) for start in range(0, length, step)[: _MOST_PARTS + 1]]
    else:
        return False
    keeps_axis = attribute(node, "keepdims", 1)
    if not 0 < len(sizes) <= _MOST_PARTS or (given and not keeps_axis):  # Runtimes differ on the latter.
        return False
    cut = cast(ir.Node, builder.add("Split", x, builder.integers(sizes), axis=axis).producer())
    cut.resize_outputs(len(sizes))
    parts = list(cut.outputs)
    for part in parts[1:]:
        part.name = builder.fresh_name(cut.name or "")
    if not keeps_axis:
        parts = [builder.add("Squeeze", part, builder.integers([axis])) for part in parts]
    rewrite(node, "SequenceConstruct", *parts)
    return True


def _element(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    sequence, position = producer(operand(node, 0), "SequenceConstruct"), scalar(node.inputs[1])
    if not sequence or position is None or not -len(sequence.inputs) <= position < len(sequence.inputs):
        return False
    rewrite(node, "Identity", operand(sequence, int(position)))
    return True


def _concat(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    sequence, axis = producer(operand(node, 0), "SequenceConstruct"), attribute(node, "axis")
    if not sequence or opset(builder.model) < _FIRST_OPSET_WITH_AXES_AS_INPUTS:
        return False
    parts = list(sequence.inputs)
    if attribute(node, "new_axis"):
        parts = [builder.add("Unsqueeze", part, builder.integers([axis])) for part in parts]
    rewrite(node, "Concat", *parts, axis=axis)
    return True


RULES = (
    (("If",), _known_branch),
    (("SplitToSequence",), _split),
    (("SequenceAt",), _element),
    (("ConcatFromSequence",), _concat),
)
