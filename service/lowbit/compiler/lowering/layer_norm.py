"""Runs layer normalisation, and the addition before it, as one pass over each row.

before: LayerNormalization(x + residual, scale, bias)
        (x - mean(x)) / Sqrt(mean((x - mean(x))^2) + epsilon) * scale + bias
after:  LayerNorm(x, scale, bias, residual)
"""

import onnx_ir as ir

from lowbit.compiler.graph import (
    Builder,
    attribute,
    constant,
    is_op,
    nodes,
    only_reader,
    operand,
    optional_operand,
    other_operand,
    rank,
    scalar,
)
from lowbit.kernels.library import DOMAIN


def fuse_layer_norms(builder: Builder) -> None:
    for node in nodes(builder.model):
        if is_op(node, "LayerNormalization"):
            x = operand(node, 0)
            wants_statistics = any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
            if _is_last_axis(x, attribute(node, "axis", -1)) and not wants_statistics:
                _fuse(
                    builder,
                    node,
                    x,
                    operand(node, 1),
                    optional_operand(node, 2),
                    attribute(node, "epsilon", 1e-5),
                    1,
                )
        elif is_op(node, "Div") and (spelled := _spelled_out(node)):
            multiply = only_reader(node.outputs[0])
            if multiply and is_op(multiply, "Mul"):
                scale, add = other_operand(multiply, node.outputs[0]), only_reader(multiply.outputs[0])
                bias = other_operand(add, multiply.outputs[0]) if add and is_op(add, "Add") else None
                if add and bias and bias.shape == scale.shape:
                    _fuse(builder, add, spelled[0], scale, bias, spelled[1], 2)
                else:
                    _fuse(builder, multiply, spelled[0], scale, None, spelled[1], 2)


def _fuse(
    builder: Builder,
    last: ir.Node,
    x: ir.Value,
    scale: ir.Value,
    bias: ir.Value | None,
    epsilon: float,
    reads: int,
) -> None:
    """``reads`` is how often the normalisation itself reads x."""
    width = _width(x)
    if (
        x.dtype != ir.DataType.FLOAT
        or not width
        or any(each and each.shape != [width] for each in (scale, bias))
    ):
        return
    residual, add = None, x.producer()
    is_private = len(x.uses()) == reads and not x.is_graph_output()
    if add and is_op(add, "Add") and is_private and all(_width(operand(add, i)) == width for i in (0, 1)):
        x, residual = operand(add, 0), operand(add, 1)
    fused = builder.before(last).add(
        "LayerNorm", x, scale, bias, residual, domain=DOMAIN, epsilon=float(epsilon)
    )
    builder.replace(last.outputs[0], fused)


def _spelled_out(divide: ir.Node) -> tuple[ir.Value, float] | None:
    """The input and epsilon of the normalisation that ends in this division."""
    deviation, root = operand(divide, 0), operand(divide, 1).producer()
    centre, add = deviation.producer(), root and is_op(root, "Sqrt") and operand(root, 0).producer()
    if not (centre and add and is_op(centre, "Sub") and is_op(add, "Add")):
        return None
    x = operand(centre, 0)
    for index in (0, 1):
        epsilon, averaged = scalar(add.inputs[index]), _mean_of(operand(add, 1 - index))
        square = averaged and averaged.producer()
        if (
            epsilon is None
            or not square
            or square.inputs[:1] != (deviation,)
            or _mean_of(operand(centre, 1)) is not x
        ):
            continue
        if (is_op(square, "Pow") and scalar(square.inputs[1]) == 2) or (
            is_op(square, "Mul") and square.inputs[1] is deviation
        ):
            return x, epsilon
    return None


def _mean_of(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    if not (node and is_op(node, "ReduceMean") and attribute(node, "keepdims", 1)):
        return None
    given = constant(optional_operand(node, 1))
    axes = attribute(node, "axes", ()) if given is None else given.reshape(-1)
    return operand(node, 0) if len(axes) == 1 and _is_last_axis(operand(node, 0), int(axes[0])) else None


def _is_last_axis(value: ir.Value, axis: int) -> bool:
    return axis == -1 or axis + 1 == rank(value)


def _width(value: ir.Value) -> int | None:
    return value.shape[-1] if value.shape and isinstance(value.shape[-1], int) else None
