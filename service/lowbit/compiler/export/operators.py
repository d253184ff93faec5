"""Rewrites each of our native operators in standard ONNX operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from lowbit.compiler.export.weights import WeightWriter
from lowbit.compiler.graph import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    SWAP_HEADS,
    Builder,
    attribute,
    constant,
    nodes,
    operand,
    opset,
    optional_operand,
)
from lowbit.errors import ModelError
from lowbit.formats.casts.fp8 import FP8_FORMATS
from lowbit.kernels.library import DOMAIN
from lowbit.runtime.graph import node_matrix

_FIRST_OPSET_WITH_CLIP_INPUTS = 11
_FIRST_OPSET_WITH_LAYER_NORM = 17
_FIRST_OPSET_WITH_FP8 = 19


class _Builder(Builder):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._decoded: dict[ir.Value, ir.Value] = {}

    def matrix(self, node: ir.Node, index: int) -> ir.Value:
        """A node's compressed input as floats. It is decoded once, in the main graph, for all its readers."""
        packed = operand(node, index)
        if packed not in self._decoded:
            matrix = node_matrix(ir.serde.serialize_node(node), np.asarray(constant(packed)))
            writer = WeightWriter(self.before(self.model.graph[0]), packed.name or "")
            self._decoded[packed] = matrix.format.export(matrix, writer)
            self.before(node)
        return self._decoded[packed]

    def number(self, value: float) -> ir.Value:
        return self.constant(np.array(value, np.float32))

    def plus(self, x: ir.Value, addend: ir.Value | None) -> ir.Value:
        return x if addend is None else self.add("Add", x, addend)


def _matmul(builder: _Builder, node: ir.Node) -> ir.Value:
    y = builder.add("MatMul", operand(node, 0), builder.transpose(builder.matrix(node, 1), (1, 0)))
    y = builder.plus(builder.plus(y, optional_operand(node, 2)), optional_operand(node, 3))
    return _activate(builder, node, y)


def _window(node: ir.Node) -> dict[str, Any]:
    """Without dilations of 1, which older opsets do not let a pool have."""
    window = {
        name: attribute(node, name) for name in ("kernel_shape", "strides", "pads", "auto_pad", "ceil_mode")
    }
    return window | ({"dilations": steps} if max(steps := attribute(node, "dilations")) > 1 else {})


def _pool(builder: _Builder, node: ir.Node) -> ir.Value:
    x, reduction = builder.transpose(operand(node, 0), CHANNELS_FIRST), attribute(node, "reduction", "max")
    op_type = "MaxPool" if reduction == "max" else "AveragePool"
    if attribute(node, "whole_image"):
        y = builder.add(f"Global{op_type}", x)
    else:
        y = builder.add(
            op_type, x, count_include_pad=1 if reduction == "mean_with_padding" else None, **_window(node)
        )
    return builder.transpose(y, CHANNELS_LAST)


def _conv(builder: _Builder, node: ir.Node) -> ir.Value:
    shape = builder.integers([attribute(node, "columns"), *attribute(node, "kernel_shape"), -1])
    w = builder.transpose(builder.add("Reshape", builder.matrix(node, 1), shape), CHANNELS_FIRST)
    x = builder.transpose(operand(node, 0), CHANNELS_FIRST)
    y = builder.add("Conv", x, w, optional_operand(node, 2), group=attribute(node, "group"), **_window(node))
    if (residual := optional_operand(node, 3)) is not None:
        y = builder.add("Add", y, builder.transpose(residual, CHANNELS_FIRST))
    return builder.transpose(_activate(builder, node, y), CHANNELS_LAST)


def _activate(builder: _Builder, node: ir.Node, y: ir.Value) -> ir.Value:
    name = attribute(node, "activation", "none")
    if name == "none":
        return y
    if name == "relu":
        return builder.add("Relu", y)
    alpha, beta = attribute(node, "alpha", 0.0), attribute(node, "beta", 0.0)
    if name == "clip":
        if opset(builder.model) < _FIRST_OPSET_WITH_CLIP_INPUTS:
            return builder.add("Clip", y, min=alpha, max=beta)
        return builder.add("Clip", y, builder.number(alpha), builder.number(beta))
    if name in ("sigmoid", "silu", "hard_sigmoid", "hard_swish"):
        is_hard = name.startswith("hard")
        gate = builder.add("HardSigmoid", y, alpha=alpha, beta=beta) if is_hard else builder.add("Sigmoid", y)
        return gate if name.endswith("sigmoid") else builder.add("Mul", y, gate)
    return builder.add("Gelu", y, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name])


def _gather(builder: _Builder, node: ir.Node) -> ir.Value:
    return builder.add("Gather", builder.matrix(node, 0), operand(node, 1))


def _decode(builder: _Builder, node: ir.Node) -> ir.Value:
    return builder.add("Identity", builder.matrix(node, 0))


def _round_fp8(builder: _Builder, node: ir.Node) -> ir.Value:
    if (version := opset(builder.model)) < _FIRST_OPSET_WITH_FP8:
        raise ModelError(
            f"Its opset, {version}, has no fp8 to round activations to; compile it with the pass"
            " opset_upgrade, or without --activations."
        )
    x, fp8 = operand(node, 0), FP8_FORMATS[attribute(node, "format")]
    factor = 2.0 ** attribute(node, "log2_scale", 0)
    held = builder.add("Clip", x, *(builder.number(sign * fp8.largest / factor) for sign in (-1, 1)))
    scaled = builder.add("Mul", held, builder.number(factor))
    narrow = builder.cast(scaled, ir.DataType.FLOAT, ir.DataType.from_numpy(fp8.dtype))
    rounded = builder.add("Div", builder.cast(narrow, None, ir.DataType.FLOAT), builder.number(factor))
    is_finite = builder.add("Less", builder.add("Abs", x), builder.number(math.inf))
    has_infinity = np.isinf(fp8.values).any()
    return builder.add("Where", is_finite, rounded, x if has_infinity else builder.number(math.nan))


def _attention(builder: _Builder, node: ir.Node) -> ir.Value:
    query, value = (builder.transpose(operand(node, index), SWAP_HEADS) for index in (0, 2))
    scores = builder.add("MatMul", query, builder.transpose(operand(node, 1), (0, 2, 3, 1)))
    scores = builder.add("Mul", scores, builder.number(attribute(node, "scale", 1.0)))
    weights = builder.add("Softmax", builder.plus(scores, optional_operand(node, 3)), axis=3)
    if attribute(node, "nan_to_zero"):
        weights = builder.add("Where", builder.add("IsNaN", weights), builder.number(0), weights)
    return builder.transpose(builder.add("MatMul", weights, value), SWAP_HEADS)


def _layer_norm(builder: _Builder, node: ir.Node) -> ir.Value:
    x = builder.plus(operand(node, 0), optional_operand(node, 3))
    scale, bias, epsilon = operand(node, 1), optional_operand(node, 2), attribute(node, "epsilon", 1e-5)
    if opset(builder.model) >= _FIRST_OPSET_WITH_LAYER_NORM:
        return builder.add("LayerNormalization", x, scale, bias, epsilon=epsilon)
    deviation = builder.add("Sub", x, builder.add("ReduceMean", x, axes=[-1]))
    variance = builder.add("ReduceMean", builder.add("Mul", deviation, deviation), axes=[-1])
    spread = builder.add("Sqrt", builder.add("Add", variance, builder.number(epsilon)))
    return builder.plus(builder.add("Mul", builder.add("Div", deviation, spread), scale), bias)


MEANINGS: dict[str, Callable[[_Builder, ir.Node], ir.Value] | None] = {
    "MatMul": _matmul,
    "Conv": _conv,
    "Pool": _pool,
    "Mul": lambda builder, node: builder.add("Mul", *node.inputs),
    "Gather": _gather,
    "Decode": _decode,
    "RoundFp8": _round_fp8,
    "Attention": _attention,
    "LayerNorm": _layer_norm,
    "RoundRows": None,  # It only speeds products up, and nothing reads it once they are replaced.
}


def replace_operators(model: ir.Model) -> None:
    """Gives the readers of our nodes standard ones instead. The caller removes the unread nodes."""
    builder = _Builder(model)
    for node in nodes(model):
        if node.domain != DOMAIN:
            continue
        if node.op_type not in MEANINGS:
            raise ModelError(f"It has the operator {node.op_type}, which is new; upgrade lowbit.")
        if meaning := MEANINGS[node.op_type]:
            builder.before(node)
            builder.replace(node.outputs[0], meaning(builder, node))
