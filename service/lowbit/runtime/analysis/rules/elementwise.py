"""Operators that work element by element, with the integer arithmetic that exporters do on shapes."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np
from onnx import TensorProto

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.facts import (
    MOST_TRACKED_VALUES,
    Fact,
    Node,
    NotKnownError,
    aligned,
    broadcast,
    keeping,
    of_values,
)
from lowbit.runtime.analysis.sizes import Size

_INT32_LIMIT = 1 << 31


def broadcasting(node: Node) -> Fact:
    if node.attribute("broadcast"):  # Before opset 7, operands were aligned in another way.
        raise NotKnownError
    shape = broadcast(*map(node.shape, node.given))
    return node.result(shape, {index: aligned(len(node.shape(index)), len(shape)) for index in node.given})


def unary(node: Node) -> Fact:
    """Further operands, such as Clip's bounds, apply to the whole tensor."""
    return node.result(node.shape(), {0: keeping(len(node.shape()))})


def _equal(a: Size, b: Size) -> Size:
    if a == b:
        return 1
    for number, other in ((a, b), (b, a)):
        if isinstance(number, int) and (isinstance(other, int) or (number < 0 and sizes.is_count(other))):
            return 0
    return sizes.opaque("equal", a, b)


def _choose(condition: Size, a: Size, b: Size) -> Size:
    if isinstance(condition, int):
        return a if condition else b
    return sizes.opaque("choose", condition, a, b, is_count=sizes.is_count(a) and sizes.is_count(b))


def _of_numbers(function: Callable[..., int]) -> Callable[..., Size]:
    def apply(*operands: Size) -> Size:
        if all(isinstance(each, int) for each in operands):
            return int(function(*operands))
        return sizes.opaque(function, *operands, is_count=all(map(sizes.is_count, operands)))

    return apply


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": sizes.add,
    "Sub": sizes.subtract,
    "Mul": sizes.multiply,
    "Div": sizes.divide,
    "Equal": _equal,
    "Where": _choose,
    "Greater": _of_numbers(operator.gt),
    "Less": _of_numbers(operator.lt),
    "Not": _of_numbers(operator.not_),
    "Max": lambda *operands: reduce(_of_numbers(max), operands),
    "Min": lambda *operands: reduce(_of_numbers(min), operands),
}


def _arithmetic(node: Node) -> Fact:
    fact = broadcasting(node)
    count = sizes.product(fact.shape or ())
    typed = node.given[1:] if node.op_type == "Where" else node.given
    is_small = isinstance(count, int) and 0 < count <= MOST_TRACKED_VALUES
    if is_small and any(node[index].values is not None for index in typed):
        function = np.frompyfunc(_ARITHMETIC[node.op_type], len(node.given), 1)
        result = np.asarray(function(*map(node.elements, node.given)), object)
        if _fits_int32(result):  # Types are not followed, and a larger number may have wrapped around.
            return of_values(result)
    return _on_row_numbers(node, fact) if node.op_type in ("Add", "Mul") and fact.place else fact


def _fits_int32(values: np.ndarray) -> bool:
    return all(abs(each) < _INT32_LIMIT for each in values.flat if isinstance(each, int))


def _on_row_numbers(node: Node, fact: Fact) -> Fact:
    """Follows ``row * width + column``, with which exporters index a flattened tensor."""
    for index in (0, 1):
        rows, other = node[index], node[1 - index]
        if rows.row_stride is None or rows.below != 1 or other.mixed:
            continue
        if node.op_type == "Add":
            stride, below = rows.row_stride, other.below
        elif other.values is not None and other.values.size == 1:
            stride, below = sizes.multiply(rows.row_stride, other.values.item()), 1
        else:
            continue
        node.excused.add(index)
        return replace(fact, mixed=rows.mixed, row_stride=stride, below=below)
    return fact


def _cast(node: Node) -> Fact:
    x, to = node[0], node.attribute("to")
    if x.values is not None and to == TensorProto.BOOL:
        return of_values(np.frompyfunc(_of_numbers(bool), 1, 1)(x.values))
    fits = x.values is not None and _fits_int32(x.values)
    is_index = x.values is not None or x.below is not None or x.row_stride is not None
    return (
        identity(node)
        if (is_index and to == TensorProto.INT64) or (fits and to == TensorProto.INT32)
        else unary(node)
    )


def identity(node: Node) -> Fact:
    node.excused.add(0)
    return node[0]


def _cast_like(node: Node) -> Fact:
    node.excused.add(1)
    return unary(node)


def _dropout(node: Node) -> list[Fact]:
    if node.has(2) and node.elements(2).item() != 0:
        raise NotKnownError
    return [unary(node), unary(node)]


def _scaled(node: Node) -> Fact:
    """QuantizeLinear and its inverse, whose scale may run along an axis."""
    rank = len(node.shape())
    is_single = sizes.product(node.shape(1)) == 1
    along = [] if is_single else range(rank) if node.attribute("block_size") else [node.axis(1)]
    return node.result(node.shape(), {0: keeping(rank, along)})


RULES = {
    " ".join(_ARITHMETIC): _arithmetic,
    "And BitShift BitwiseAnd BitwiseOr BitwiseXor GreaterOrEqual LessOrEqual Mean Mod Or": broadcasting,
    "Pow PRelu StringConcat Sum Xor": broadcasting,
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu": unary,
    "HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal RegexFullMatch Relu Round": unary,
    "Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu": unary,
    "Cast": _cast,
    "CastLike": _cast_like,
    "Dropout": _dropout,
    "Identity": identity,
    "QuantizeLinear DequantizeLinear": _scaled,
}
