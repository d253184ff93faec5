"""Replaces the nodes that read a weight with our operators, which read it compressed."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Builder,
    attribute,
    nodes,
    optional_operand,
    rank,
)
from lowbit.compiler.lowering.channels_last import channels_last_shape, window_attributes
from lowbit.compiler.quantization.layers import Layer, Use
from lowbit.compiler.quantization.rounding import StoredWeight
from lowbit.formats.base import Format
from lowbit.formats.registry import UNCOMPRESSED_FORMAT
from lowbit.kernels.library import DOMAIN

_FLOAT = ir.DataType.FLOAT
_MOST_PADDING_BYTES = 1 << 14
_FEWEST_INTEGER_CHANNELS = 16
"""A window over fewer channels, as in a model's first layer, gains little from integers and is sensitive."""
_FEWEST_INTEGER_DEPTH, _FEWEST_INTEGER_USES = 32, 32
"""Rounding an input pays only in a product that is this deep, and that reads each value this often."""


def reason_to_decode(layer: Layer, use: Use) -> str | None:
    """Why our kernels cannot run a node, which then gets the weight as floats. None if they can."""
    if use.axes != layer.axes:
        return "it is multiplied from both sides"
    if use.kind != "convolution":
        return None
    window = layer.window(use).sizes
    if len(window) != 2:
        return f"it is a {len(window)}-D convolution"
    return None if window_attributes(use.node, window) else "its padding is not the same in every runtime"


def _gains_from_integers(layer: Layer, use: Use) -> bool:
    taps = math.prod(layer.array.shape[axis] for axis in use.view[2:])
    uses = layer.columns // attribute(use.node, "group", 1) * taps
    has_few_channels = taps > 1 and layer.depth // taps < _FEWEST_INTEGER_CHANNELS
    return layer.depth >= _FEWEST_INTEGER_DEPTH and uses >= _FEWEST_INTEGER_USES and not has_few_channels


def lower_layer(builder: Builder, layer: Layer, stored: StoredWeight, integers: bool) -> None:
    """Without ``integers``, the weight's products are computed in floats."""
    format = cast(Format, stored.format)
    packed = _swap_in_packed(builder, layer, stored)
    described: dict[str, Any] = {
        "domain": DOMAIN,
        "format": format.name,
        "columns": layer.columns,
        "depth": layer.depth,
        "group_size": format.group_size,
    }
    for use in layer.uses:
        if reason_to_decode(layer, use):
            continue
        builder.before(use.node)
        exact = not (integers and _gains_from_integers(layer, use))
        arithmetic = {
            "exact": int(exact),
            "integers": 1 if format.integers_on_request and not exact else None,
        }
        if use.kind == "lookup":
            indices = builder.cast(use.activations, use.activations.dtype, ir.DataType.INT64)
            result = builder.cast(builder.add("Gather", packed, indices, **described), _FLOAT, use.dtype)
        elif use.kind == "convolution":
            result = _convolution(builder, layer, use, packed, described | arithmetic)
        else:
            result = _product(builder, use, packed, described | arithmetic)
        builder.replace(use.node.outputs[0], result)

    # Whatever still reads the weight gets it decoded: at load for a constant, and each run for a variable.
    matrix = builder.before(builder.model.graph[0]).add("Decode", packed, **described)
    ordered = builder.add(
        "Reshape", matrix, builder.integers([layer.array.shape[axis] for axis in layer.axes])
    )
    logical = builder.transpose(ordered, np.argsort(layer.axes).tolist())
    logical = builder.cast(logical, _FLOAT, ir.DataType.from_numpy(layer.array.dtype))
    logical.type, logical.shape = layer.value.type, layer.value.shape
    layer.value.replace_all_uses_with(logical)


def lower_uncompressed_convolutions(builder: Builder, layers: Sequence[Layer]) -> None:
    """Runs convolutions that stay in fp32 on our kernels too, if others do, to spare changes of layout."""
    if not any((node.domain, node.op_type) == (DOMAIN, "Conv") for node in nodes(builder.model)):
        return
    for layer in layers:
        is_native = all(use.kind == "convolution" and not reason_to_decode(layer, use) for use in layer.uses)
        is_constant = layer.value.is_initializer() and layer.array.size and layer.array.dtype == np.float32
        if layer.uses and is_native and is_constant and not layer.other_readers:
            data = UNCOMPRESSED_FORMAT.quantize(layer.matrix()).pack()
            if data.size <= layer.array.nbytes + _MOST_PADDING_BYTES:
                lower_layer(builder, layer, StoredWeight(UNCOMPRESSED_FORMAT, data), integers=False)


def _swap_in_packed(builder: Builder, layer: Layer, stored: StoredWeight) -> ir.Value:
    """Adds the compressed bytes under the weight's name: an input for a variable, else an initializer."""
    graph = builder.model.graph
    packed = ir.val(layer.name, ir.DataType.UINT8, [stored.data.size])
    if layer.value.is_graph_input():
        graph.inputs[graph.inputs.index(layer.value)] = packed
    else:
        graph.initializers.pop(layer.name)
        packed.const_value = ir.Tensor(stored.data, name=layer.name)
        graph.register_initializer(packed)
    return packed


def _product(builder: Builder, use: Use, packed: ir.Value, attributes: dict[str, Any]) -> ir.Value:
    node, x = use.node, builder.cast(use.activations, use.dtype, _FLOAT)
    if use.kind == "product":
        y = builder.add(
            "MatMul", builder.transpose(x, (1, 0)) if attribute(node, "transA") else x, packed, **attributes
        )
    else:  # W @ x is the transpose of (x.T @ W.T).
        axes = list(range(2 if node.op_type == "Gemm" else rank(use.activations) or 0))
        swap = axes[:-2] + axes[-2:][::-1]
        x = x if attribute(node, "transB") else builder.transpose(x, swap)
        y = builder.transpose(builder.add("MatMul", x, packed, **attributes), swap)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        y = builder.add("Mul", y, builder.constant(np.array(alpha, np.float32)))
    if (bias := optional_operand(node, 2)) is not None and (beta := attribute(node, "beta", 1.0)) != 0:
        bias = builder.cast(bias, use.dtype, _FLOAT)
        if beta != 1:
            bias = builder.add("Mul", bias, builder.constant(np.array(beta, np.float32)))
        y = builder.add("Add", y, bias)
    return builder.cast(y, _FLOAT, use.dtype)


def _convolution(
    builder: Builder, layer: Layer, use: Use, packed: ir.Value, attributes: dict[str, Any]
) -> ir.Value:
    node, window = use.node, window_attributes(use.node, layer.window(use).sizes) or {}
    bias = optional_operand(node, 2)
    y = builder.add(
        "Conv",
        builder.transpose(builder.cast(use.activations, use.dtype, _FLOAT), CHANNELS_LAST),
        packed,
        None if bias is None else builder.cast(bias, use.dtype, _FLOAT),
        group=attribute(node, "group", 1),
        **window,
        **attributes,
    )
    y.dtype, y.shape = _FLOAT, channels_last_shape(node.outputs[0])
    return builder.cast(builder.transpose(y, CHANNELS_FIRST), _FLOAT, use.dtype)
