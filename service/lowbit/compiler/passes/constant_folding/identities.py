"""Rules for steps that change nothing. Each becomes an Identity, which the next clean-up removes."""

import numpy as np
import onnx_ir as ir

from lowbit.compiler.frontend.shapes import Facts
from lowbit.compiler.graph import (
    Builder,
    attribute,
    constant,
    is_random,
    operand,
    optional_operand,
    producer,
    rewrite,
    same_shape,
    scalar,
)

_NEUTRAL = {"Add": (0, (1, 0)), "Sub": (0, (1,)), "Mul": (1, (1, 0)), "Div": (1, (1,))}
"""For each operator, the number that changes nothing, and the inputs at which it may stand."""


def _pass_on(node: ir.Node, index: int = 0) -> bool:
    rewrite(node, "Identity", operand(node, index))
    return True


def _neutral_arithmetic(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    """The number must be exact: an epsilon of 1e-12 is there for a reason."""
    neutral, places = _NEUTRAL[node.op_type]
    for place in places:
        number = constant(node.inputs[place])
        if number is not None and number.ndim == 0 and number == neutral:
            return _pass_on(node, 1 - place)
    return False


def _cast(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    return operand(node, 0).dtype == attribute(node, "to") and _pass_on(node)


def _cast_like(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    if (dtype := operand(node, 1).dtype) is None:
        return False
    node.op_type = "Cast"
    node.resize_inputs(1)
    node.attributes.add(ir.AttrInt64("to", int(dtype)))
    return True


def _keeps_order(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    """These operators keep the order of elements, so a result of the same shape is the same tensor."""
    return same_shape(operand(node, 0), node.outputs[0]) and _pass_on(node)


def _whole_slice(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    steps = np.ones(1) if optional_operand(node, 4) is None else constant(node.inputs[4])
    return steps is not None and bool((steps > 0).all()) and _keeps_order(builder, node, facts)


def _transpose(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    order = list(attribute(node, "perm", ()))
    return bool(order) and order == sorted(order) and _pass_on(node)


def _dropout(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    if is_random(node) or any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:]):
        return False
    node.resize_outputs(1)
    return _pass_on(node)


def _concat(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    axis = attribute(node, "axis")
    parts = [part for part in node.inputs if part and not (part.shape and part.shape[axis] == 0)]
    if not parts or 1 < len(parts) == len(node.inputs):
        return False
    if len(parts) == 1:
        return _pass_on(node, node.inputs.index(parts[0]))
    rewrite(node, "Concat", *parts, axis=axis)
    return True


def _overwrite_all(builder: Builder, node: ir.Node, facts: Facts) -> bool:
    """``x[:] = y``, which exporters write as a ScatterND to the rows 0, 1, 2 and so on."""
    data, places, updates = (operand(node, index) for index in range(3))
    if attribute(node, "reduction", "none") != "none" or not (data.shape and same_shape(data, updates)):
        return False
    if places.shape is None or list(places.shape) != [data.shape[0], 1]:
        return False
    if (rows := constant(places)) is not None:
        return np.array_equal(rows[:, 0], np.arange(len(rows))) and _pass_on(node, 2)
    column = producer(places, "Reshape", "Unsqueeze")
    numbers = column and producer(operand(column, 0), "Range")
    is_counting = numbers is not None and (scalar(numbers.inputs[0]), scalar(numbers.inputs[2])) == (0, 1)
    return is_counting and _pass_on(node, 2)


RULES = (
    (tuple(_NEUTRAL), _neutral_arithmetic),
    (("CastLike",), _cast_like),
    (("Cast",), _cast),
    (("Expand", "Flatten", "Reshape", "Squeeze", "Tile"), _keeps_order),
    (("Slice",), _whole_slice),
    (("Transpose",), _transpose),
    (("Dropout",), _dropout),
    (("Concat",), _concat),
    (("ScatterND",), _overwrite_all),
)
