"""Fuses the bias, residual and activation after one of our products, so that its output is written once.

before: MatMul(x, W) -> Add(bias) -> Add(residual) -> Gelu
after:  MatMul(x, W, bias, residual, activation="gelu")
"""

from typing import Any

import onnx_ir as ir

from lowbit.compiler.graph import (
    Builder,
    attribute,
    is_op,
    nodes,
    only_reader,
    operand,
    optional_operand,
    other_operand,
    rank,
    same_shape,
    scalar,
)
from lowbit.kernels.library import DOMAIN

_BIAS, _RESIDUAL = 2, 3
_GATED = {"Sigmoid": "silu", "HardSigmoid": "hard_swish"}


def fuse_epilogues(builder: Builder) -> None:
    products = [n for n in nodes(builder.model) if n.domain == DOMAIN and n.op_type in ("MatMul", "Conv")]
    for product in products:
        product.resize_inputs(_RESIDUAL + 1)
        if product.inputs[_BIAS] is None:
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
    if is_row and len(shape or ()) <= (rank(y) or rank(operand(product, 0)) or 1):
        product.replace_input_with(_BIAS, bias)
        _absorb(builder, add, y)


def _fuse_residual(builder: Builder, product: ir.Node) -> None:
    y = product.outputs[0]
    add = only_reader(y)
    if add and is_op(add, "Add") and same_shape(y, residual := other_operand(add, y)):
        product.replace_input_with(_RESIDUAL, residual)
        _absorb(builder, add, y)


def _fuse_activation(builder: Builder, product: ir.Node) -> None:
    y = product.outputs[0]
    while reader := only_reader(y, "Reshape", "Transpose"):
        y = reader.outputs[0]
    gate = _gate_of(y)
    if not (node := gate or only_reader(y)) or not (attributes := _activation(node, y)):
        return
    if gate:
        attributes["activation"] = _GATED[gate.op_type]
        node = gate.outputs[0].consumers()[0]
    product.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})
    _absorb(builder, node, y)


def _gate_of(y: ir.Value) -> ir.Node | None:
    """The sigmoid in y * sigmoid(y), if nothing else reads y."""
    for gate in y.consumers():
        times = only_reader(gate.outputs[0]) if is_op(gate, *_GATED) and gate.graph is y.graph else None
        if (
            times
            and is_op(times, "Mul")
            and y in times.inputs
            and len(y.uses()) == 2
            and not y.is_graph_output()
        ):
            return gate
    return None


def _activation(node: ir.Node, y: ir.Value) -> dict[str, Any] | None:
    """The attributes with which a product does the work of ``node``."""
    if is_op(node, "Relu", "Sigmoid"):
        return {"activation": node.op_type.lower()}
    if is_op(node, "Gelu"):
        return {"activation": "gelu_tanh" if attribute(node, "approximate") == "tanh" else "gelu"}
    if is_op(node, "HardSwish"):
        return {"activation": "hard_swish", "alpha": 1 / 6, "beta": 0.5}
    if is_op(node, "HardSigmoid"):
        slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
        return {"activation": "hard_sigmoid", "alpha": slope, "beta": offset}
    if is_op(node, "Clip") and node.inputs[0] is y:
        least, most = (
            attribute(node, name, scalar(optional_operand(node, i))) for i, name in ((1, "min"), (2, "max"))
        )
        if least is not None and most is not None and least <= most:
            return {"activation": "clip", "alpha": least, "beta": most}
    return None


def _absorb(builder: Builder, node: ir.Node, y: ir.Value) -> None:
    """Removes a node whose work ``y`` now includes."""
    builder.replace(node.outputs[0], y)
    if node.graph is not None:
        node.graph.remove(node, safe=True)
