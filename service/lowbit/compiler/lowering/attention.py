"""Fuses scaled dot-product attention, as both PyTorch exporters and hand-written layers spell it.

    before: MatMul(Softmax(MatMul(q * a, transposed k * b) / c + mask), v), each [batch, heads, length, size]
    after:  Transpose(Attention(Transpose(q), Transpose(k), Transpose(v), mask, scale=a * b / c))

The new transposes cancel those with which the model split and joined its heads.
"""

from dataclasses import dataclass

import onnx_ir as ir

from lowbit.compiler import graph
from lowbit.compiler.graph import Builder, attribute, is_op, nodes, only_reader, operand, opset, rank, scalar
from lowbit.compiler.lowering.sizes import evaluate, sizes_of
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
        result = product.outputs[0]
        idle_reshapes = [node for node in result.consumers() if _keeps_shape(node, result, match)]
        builder.replace(result, builder.transpose(fused, graph.SWAP_HEADS))
        for reshape in idle_reshapes:
            reshape.outputs[0].replace_all_uses_with(operand(reshape, 0))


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
    restores = rank(scores) == 4 and evaluate(operand(reshape, 1)) == sizes_of(scores)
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
    sizes, folded = sizes_of(key) or [], evaluate(operand(fold, 1)) or []
    if (
        len(sizes) == 4
        and folded[1:] == sizes[2:]
        and evaluate(operand(unfold, 1)) == [*sizes[:2], sizes[3], sizes[2]]
    ):
        return key
    return None


def _keeps_shape(node: ir.Node, result: ir.Value, match: _Match) -> bool:
    """Whether a node reshapes attention's result to the shape that it has."""
    if not (is_op(node, "Reshape") and node.inputs[0] is result and only_reader(node.outputs[0])):
        return False
    target = evaluate(operand(node, 1)) or []
    own, query, value = (sizes_of(each) or [] for each in (result, match.query, match.value))
    if not len(target) == len(own) == len(query) == len(value) == 4:
        return False
    aliases = (own[0], own[1], query[2], value[3])
    return all(size in (-1, own[axis], aliases[axis]) for axis, size in enumerate(target))
