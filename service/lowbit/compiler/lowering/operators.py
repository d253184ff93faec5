"""Replaces the nodes that read a weight with our operators, which read it compressed."""

from typing import Any, cast

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import CHANNELS_FIRST, CHANNELS_LAST, Builder, attribute, optional_operand, rank
from lowbit.compiler.quantization.layers import Layer, Use
from lowbit.compiler.quantization.rounding import StoredWeight
from lowbit.formats.base import Format
from lowbit.kernels.library import DOMAIN

_FLOAT = ir.DataType.FLOAT
_FEWEST_NATIVE_CHANNELS = 16


def reason_to_decode(layer: Layer, use: Use, format: Format) -> str | None:
    """Why our kernels cannot run a node, which then gets the weight as floats. None if they can."""
    if use.axes != layer.axes:
        return "it is multiplied from both sides"
    if use.kind != "convolution":
        return None
    window, channels = layer.window(use), layer.array.shape[use.view[1]]
    if len(window.sizes) != 2:
        return f"it is a {len(window.sizes)}-D convolution"
    if window.groups != 1:
        return "it is a grouped convolution"
    if not window.has_fixed_pads:
        return "its padding depends on the image's size"
    if channels < _FEWEST_NATIVE_CHANNELS:
        return f"it has under {_FEWEST_NATIVE_CHANNELS} input channels"
    if window.sizes != (1, 1) and channels % format.depth_step:
        return f"its input channels are not a multiple of {format.depth_step}"
    return None


def lower_layer(builder: Builder, layer: Layer, stored: StoredWeight, exact: bool) -> None:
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
        if reason_to_decode(layer, use, format):
            continue
        builder.before(use.node)
        if use.kind == "lookup":
            indices = builder.cast(use.activations, use.activations.dtype, ir.DataType.INT64)
            result = builder.cast(builder.add("Gather", packed, indices, **described), _FLOAT, use.dtype)
        elif use.kind == "convolution":
            result = _convolution(builder, layer, use, packed, {**described, "exact": int(exact)})
        else:
            result = _product(builder, use, packed, {**described, "exact": int(exact)})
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
    window, bias = layer.window(use), optional_operand(use.node, 2)
    y = builder.add(
        "Conv",
        builder.transpose(builder.cast(use.activations, use.dtype, _FLOAT), CHANNELS_LAST),
        packed,
        None if bias is None else builder.cast(bias, use.dtype, _FLOAT),
        kernel_shape=list(window.sizes),
        strides=list(window.strides),
        dilations=list(window.dilations),
        pads=[window.pads(axis)[side] for side in (0, 1) for axis in (0, 1)],
        **attributes,
    )
    return builder.cast(builder.transpose(y, CHANNELS_FIRST), _FLOAT, use.dtype)
