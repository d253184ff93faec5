"""Fuses the bias, residual and activation after one of our products, so that its output is written once.

before: MatMul(x, W) -> Add(bias) -> Add(residual) -> Gelu
after:  MatMul(x, W, bias, residual, activation="gelu")
"""

import onnx_ir as ir

from lowbit.compiler import graph
from lowbit.compiler.graph import Builder, attribute, nodes, only_reader, operand, other_operand, rank
from lowbit.kernels.library import DOMAIN

_BIAS, _RESIDUAL = 2, 3


def fuse_epilogues(builder: Builder) -> None:
    products = [n for n in nodes(builder.model) if n.domain == DOMAIN and n.op_type in ("MatMul", "Conv")]
    for product in products:
        product.resize_inputs(_RESIDUAL + 1)
        if product.op_type == "MatMul":
            _fuse_bias(builder, product)
        _fuse_residual(builder, product)
        _fuse_activation(builder, product)


def _fuse_bias(builder: Builder, product: ir.Node) -> None:
    y = product.outputs[0]
    if not (add := only_reader(y, "Add")):
        return
    bias = other_operand(add, y)
    shape = bias.shape
    is_row = shape and shape[-1] == attribute(product, "columns") and all(size == 1 for size in shape[:-1])
    if is_row and len(shape or ()) <= (rank(operand(product, 0)) or 1):
        product.replace_input_with(_BIAS, bias)
        _absorb(builder, add, y)


def _fuse_residual(builder: Builder, product: ir.Node) -> None:
    y: ir.Value = product.outputs[0]
    if product.op_type == "Conv":
        back = only_reader(y, "Transpose")
        if not (back and tuple(attribute(back, "perm", ())) == graph.CHANNELS_FIRST):
            return
        y = back.outputs[0]
    add = only_reader(y, "Add")
    if not (add and _same_shape(y, residual := other_operand(add, y))):
        return
    if product.op_type == "Conv":
        residual = builder.before(add).transpose(residual, graph.CHANNELS_LAST)
    product.replace_input_with(_RESIDUAL, residual)
    _absorb(builder, add, y)


def _fuse_activation(builder: Builder, product: ir.Node) -> None:
    y = product.outputs[0]
    while reader := only_reader(y, "Reshape", "Transpose"):
        y = reader.outputs[0]
    if reader := only_reader(y, "Relu", "Gelu"):
        name = "gelu_tanh" if attribute(reader, "approximate") == "tanh" else reader.op_type.lower()
        product.attributes.add(ir.AttrString("activation", name))
        _absorb(builder, reader, y)


def _absorb(builder: Builder, node: ir.Node, y: ir.Value) -> None:
    """Removes a node whose work ``y`` now includes."""
    builder.replace(node.outputs[0], y)
    if node.graph is not None:
        node.graph.remove(node, safe=True)


def _same_shape(a: ir.Value, b: ir.Value) -> bool:
    return a.shape is not None and a.shape == b.shape and not a.shape.has_unknown_dim()
