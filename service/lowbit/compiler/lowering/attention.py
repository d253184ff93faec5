"""Fuses scaled dot-product attention, as both PyTorch exporters and hand-written layers spell it.

    before: MatMul(Softmax(MatMul(q * a, transposed k * b) / c + mask), v), each [batch, heads, length, size]
    after:  Transpose(Attention(Transpose(q), Transpose(k), Transpose(v), mask, scale=a * b / c))

The new transposes cancel those with which the model split and joined its heads.
"""

from dataclasses import dataclass

import onnx_ir as ir

from lowbit.compiler import graph
from lowbit.compiler.graph import Builder, attribute, is_op, nodes, operand, opset, rank, scalar
from lowbit.kernels.library import DOMAIN

_FIRST_OPSET_WITH_ONE_AXIS_SOFTMAX = 13


@dataclass(frozen=True)
class _Match:
    query: ir.Value
    transposed_key: ir.Value
    value: ir.Value
    mask: ir.Value | None
    scale: float
    nan_to_zero: bool


def fuse_attention(builder: Builder) -> None:
    if opset(builder.model) < _FIRST_OPSET_WITH_ONE_AXIS_SOFTMAX:
        return
    for product in nodes(builder.model):
        if not (is_op(product, "MatMul") and (match := _match(product))):
            continue
        query, key = builder.before(product).transpose(match.query, graph.SWAP_HEADS), match.transposed_key
        plain_key = _before_reshaped_swap(key)
        key = builder.transpose(plain_key or key, graph.SWAP_HEADS if plain_key else (0, 3, 1, 2))
        inputs = query, key, builder.transpose(match.value, graph.SWAP_HEADS), match.mask
        guards = int(match.nan_to_zero)
        fused = builder.add("Attention", *inputs, domain=DOMAIN, scale=match.scale, nan_to_zero=guards)
        fused.dtype, fused.shape = ir.DataType.FLOAT, ir.Shape([None] * 4)
        builder.replace(product.outputs[0], builder.transpose(fused, graph.SWAP_HEADS))


def _match(product: ir.Node) -> _Match | None:
    weights, nan_to_zero = _before_nan_guard(operand(product, 0))
    scores = _before_softmax(weights)
    if scores is None:
        return None
    add = _producer(scores, "Add")
    splits = [(operand(add, i), operand(add, 1 - i)) for i in (0, 1)] if add else [(scores, None)]
    for scaled, mask in splits:
        raw, scale = _before_scaling(scaled)
        first = _producer(raw, "MatMul")
        if first is None or (mask is not None and rank(mask) not in range(5)):
            continue
        (query, query_scale), (key, key_scale) = (_before_scaling(operand(first, i)) for i in (0, 1))
        value = operand(product, 1)
        if all(rank(each) == 4 and each.dtype == ir.DataType.FLOAT for each in (query, key, value)):
            return _Match(query, key, value, mask, scale * query_scale * key_scale, nan_to_zero)
    return None


def _producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Ignores the producer of a graph output, since fusing it would not spare its work."""
    return None if value.is_graph_output() else graph.producer(value, *op_types)


def _before_nan_guard(weights: ir.Value) -> tuple[ir.Value, bool]:
    where = _producer(weights, "Where")
    test = where and _producer(operand(where, 0), "IsNaN")
    if where and test and scalar(where.inputs[1]) == 0 and test.inputs[0] is where.inputs[2]:
        return operand(where, 2), True
    return weights, False


def _before_softmax(weights: ir.Value) -> ir.Value | None:
    if (softmax := _producer(weights, "Softmax")) and attribute(softmax, "axis", -1) in (-1, 3):
        return operand(softmax, 0)
    # Upgrading an old Softmax wraps it as Reshape(Softmax(Flatten(x)), Shape(x)).
    reshape = _producer(weights, "Reshape")
    softmax = reshape and _producer(operand(reshape, 0), "Softmax")
    flatten = softmax and _producer(operand(softmax, 0), "Flatten")
    if not (reshape and softmax and flatten and attribute(softmax, "axis", -1) in (-1, 1)):
        return None
    scores = operand(flatten, 0)
    restores = rank(scores) == 4 and graph.same_shape(weights, scores)
    return scores if restores and attribute(flatten, "axis", 1) in (-1, 3) else None


def _before_scaling(value: ir.Value) -> tuple[ir.Value, float]:
    if node := _producer(value, "Mul", "Div"):
        for index in (1, 0) if node.op_type == "Mul" else (1,):
            if number := scalar(node.inputs[index]):
                source, scale = _before_scaling(operand(node, 1 - index))
                return source, scale * number if node.op_type == "Mul" else scale / number
    return value, 1.0


def _before_reshaped_swap(value: ir.Value) -> ir.Value | None:
    """The key before Reshape, Transpose, Reshape, which is how the dynamo exporter swaps its last axes."""
    unfold = _producer(value, "Reshape")
    swap = unfold and _producer(operand(unfold, 0), "Transpose")
    fold = swap and _producer(operand(swap, 0), "Reshape")
    if not (unfold and swap and fold and tuple(attribute(swap, "perm", ())) == (0, 2, 1)):
        return None
    key = operand(fold, 0)
    sizes = _sizes(key)
    keeps_matrices = len(sizes) == 4 and _sizes(fold.outputs[0])[1:] == sizes[2:]
    return key if keeps_matrices and _sizes(value) == [*sizes[:2], sizes[3], sizes[2]] else None


def _sizes(value: ir.Value) -> list[int | ir.SymbolicDim]:
    """Sizes that are equal here are equal in every run. Empty if any is unknown."""
    return [] if value.shape is None or value.shape.has_unknown_dim() else list(value.shape)
