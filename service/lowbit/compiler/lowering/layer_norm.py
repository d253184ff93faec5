"""Runs layer normalisation, and the addition before it, as one pass over each row.

before: LayerNormalization(x + residual, scale, bias)
        (x - mean(x)) / Sqrt(mean((x - mean(x))^2) + epsilon) * scale + bias
after:  LayerNorm(x, scale, bias, residual)
"""

from typing import NamedTuple

import onnx_ir as ir

from lowbit.compiler import graph
from lowbit.compiler.graph import Builder, attribute, is_op, only_reader, operand, producer, scalar
from lowbit.kernels.library import DOMAIN


class _Norm(NamedTuple):
    x: ir.Value
    epsilon: float
    reads: int
    """How often the normalisation itself reads x."""


def fuse_layer_norms(builder: Builder) -> None:
    for node in graph.nodes(builder.model):
        if is_op(node, "LayerNormalization"):
            norm = _Norm(operand(node, 0), attribute(node, "epsilon", 1e-5), reads=1)
            wants_statistics = any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
            if _is_last_axis(norm.x, attribute(node, "axis", -1)) and not wants_statistics:
                _fuse(builder, node, norm, operand(node, 1), graph.optional_operand(node, 2))
        elif (spelled := _spelled_out(node)) and (multiply := only_reader(node.outputs[0], "Mul")):
            scale, add = (
                graph.other_operand(multiply, node.outputs[0]),
                only_reader(multiply.outputs[0], "Add"),
            )
            if add and (bias := graph.other_operand(add, multiply.outputs[0])).shape == scale.shape:
                _fuse(builder, add, spelled, scale, bias)
            else:
                _fuse(builder, multiply, spelled, scale, None)


def _fuse(builder: Builder, last: ir.Node, norm: _Norm, scale: ir.Value, bias: ir.Value | None) -> None:
    x, width = norm.x, _width(norm.x)
    is_float_row = width and x.dtype == ir.DataType.FLOAT
    if not is_float_row or any(each and each.shape != [width] for each in (scale, bias)):
        return
    residual, add = None, producer(x, "Add")
    is_private = len(x.uses()) == norm.reads and not x.is_graph_output()
    if add and is_private and all(_width(operand(add, i)) == width for i in (0, 1)):
        x, residual = operand(add, 0), operand(add, 1)
    builder.before(last)
    fused = builder.add("LayerNorm", x, scale, bias, residual, domain=DOMAIN, epsilon=float(norm.epsilon))
    builder.replace(last.outputs[0], fused)


def _spelled_out(divide: ir.Node) -> _Norm | None:
    """The normalisation that ends in this node, if it is such a division."""
    if not (is_op(divide, "Div") and (root := producer(operand(divide, 1), "Sqrt"))):
        return None
    deviation = operand(divide, 0)
    centre, add = producer(deviation, "Sub"), producer(operand(root, 0), "Add")
    if not (centre and add and _mean_of(operand(centre, 1)) is operand(centre, 0)):
        return None
    for index in (0, 1):
        epsilon, averaged = scalar(add.inputs[index]), _mean_of(operand(add, 1 - index))
        square = averaged and producer(averaged, "Pow", "Mul")
        if epsilon is None or not square or square.inputs[0] is not deviation:
            continue
        if scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is deviation:
            return _Norm(operand(centre, 0), epsilon, reads=2)
    return None


def _mean_of(value: ir.Value) -> ir.Value | None:
    node = producer(value, "ReduceMean")
    if not (node and attribute(node, "keepdims", 1)):
        return None
    given = graph.constant(graph.optional_operand(node, 1))
    axes = attribute(node, "axes", ()) if given is None else given.reshape(-1)
    return operand(node, 0) if len(axes) == 1 and _is_last_axis(operand(node, 0), int(axes[0])) else None


def _is_last_axis(value: ir.Value, axis: int) -> bool:
    return axis == -1 or axis + 1 == graph.rank(value)


def _width(value: ir.Value) -> int | None:
    return value.shape[-1] if value.shape and isinstance(value.shape[-1], int) else None
