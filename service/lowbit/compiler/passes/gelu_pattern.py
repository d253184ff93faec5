"""Fuses a spelled-out GELU, keeping its erf or tanh form, since the two differ by up to 5e-4.

    before: x * 0.5 * (1 + Erf(x / sqrt(2)))
            x * 0.5 * (1 + Tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))
    after:  Gelu(x)    Gelu(x, approximate="tanh")

Exporters order and group the arithmetic in many ways, so each side is expanded to a polynomial and compared.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from lowbit.compiler.graph import Builder, is_op, nodes, only_reader, operand, opset, producer, scalar
from lowbit.compiler.passes.opset_upgrade import TARGET_OPSET

Polynomial = Mapping[tuple[int, int], float]
"""Coefficients by (power of x, power of the Erf or Tanh)."""

_X: Polynomial = {(1, 0): 1.0}
_CURVE: Polynomial = {(0, 1): 1.0}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_FORMS: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): math.sqrt(2 / math.pi), (3, 0): math.sqrt(2 / math.pi) * 0.044715}),
}
_ARITHMETIC = ("Add", "Mul", "Div", "Pow")
_MOST_STEPS = 6


def run(model: ir.Model) -> None:
    if opset(model) < TARGET_OPSET:
        return
    builder = Builder(model)
    for curve in nodes(model):
        if is_op(curve, *_FORMS) and (match := _match(curve)):
            x, last = match
            gelu = builder.before(last).add("Gelu", x, approximate=_FORMS[curve.op_type][0])
            builder.replace(last.outputs[0], gelu)


def _match(curve: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    argument = operand(curve, 0)
    if argument.dtype not in (None, ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return None
    tolerance = 1e-3 if argument.dtype == ir.DataType.FLOAT16 else 1e-5
    for x in _ancestors(argument, _MOST_STEPS):
        if x.shape == () or not _close(_expand(argument, {x: _X}), _FORMS[curve.op_type][1], tolerance):
            continue
        value = curve.outputs[0]
        while reader := only_reader(value, *_ARITHMETIC):
            value = reader.outputs[0]
            if _close(_expand(value, {x: _X, curve.outputs[0]: _CURVE}), _GELU, tolerance):
                return x, reader
    return None


def _ancestors(value: ir.Value, steps: int) -> Iterator[ir.Value]:
    if steps and (node := producer(value, *_ARITHMETIC)):
        for index in range(2):
            yield operand(node, index)
            yield from _ancestors(operand(node, index), steps - 1)


def _expand(
    value: ir.Value, symbols: Mapping[ir.Value, Polynomial], steps: int = _MOST_STEPS
) -> Polynomial | None:
    if value in symbols:
        return symbols[value]
    if (number := scalar(value)) is not None:
        return {(0, 0): number}
    if not (steps and (node := producer(value, *_ARITHMETIC))):
        return None
    left, right = (_expand(operand(node, index), symbols, steps - 1) for index in range(2))
    if left is None or right is None:
        return None
    if node.op_type == "Add":
        return {key: left.get(key, 0.0) + right.get(key, 0.0) for key in {*left, *right}}
    if node.op_type == "Mul":
        return _product(left, right)
    number = scalar(node.inputs[1])
    if node.op_type == "Div":
        return _product(left, {(0, 0): 1 / number}) if number else None
    square = _product(left, left)
    return square if number == 2 else _product(left, square) if number == 3 else None


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: dict[tuple[int, int], float] = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            result[i + k, j + m] += a * b
    return result


def _close(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    return (
        found is not None
        and found.keys() == wanted.keys()
        and all(math.isclose(found[key], wanted[key], rel_tol=tolerance) for key in wanted)
    )
