"""Small ONNX graphs with seeded weights, for timing one kind of layer."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import lowbit


def _save(nodes: list[onnx.NodeProto], weights: dict[str, np.ndarray], shape: list, path: Path) -> None:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, path.stem, [x], [y], initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def save_layer_chain(path: Path, layers: int = 4, width: int = 4096) -> None:
    rng = np.random.default_rng(0)
    weights = {f"w{i}": rng.standard_normal((width, width), np.float32) / width**0.5 for i in range(layers)}
    values = ["x", *(f"h{i}" for i in range(1, layers)), "y"]
    nodes = [helper.make_node("MatMul", [values[i], f"w{i}"], [values[i + 1]]) for i in range(layers)]
    _save(nodes, weights, ["rows", width], path)


def save_conv_gelu(path: Path, channels: int, side: int) -> None:
    weight = np.random.default_rng(0).standard_normal((channels, channels, 3, 3), np.float32)
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["h"], kernel_shape=[3, 3], pads=[1] * 4),
        helper.make_node("Gelu", ["h"], ["y"], approximate="tanh"),
    ]
    _save(nodes, {"w": weight / (9 * channels) ** 0.5}, [1, channels, side, side], path)


def save_fp8_conv_gelu(source: Path, path: Path) -> None:
    """Rewrite what `save_conv_gelu` saved as standard ONNX spells fp8: both operands are dequantized."""
    graph = onnx.load(source).graph
    weight = numpy_helper.to_array(graph.initializer[0])
    log2_scale = lowbit.select_scale(weight, "e4m3fnuz").log2_scale
    weights = {
        "w8": lowbit.to_fp8(weight, log2_scale=log2_scale),
        "w_scale": np.array(2.0**-log2_scale, np.float32),
        "x_scale": np.array(1, np.float32),
        "zero": lowbit.to_fp8(0.0),
    }
    graph.node[0].input[0] = "rounded"
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "x_scale", "zero"], ["x8"]),
        helper.make_node("DequantizeLinear", ["x8", "x_scale", "zero"], ["rounded"]),
        helper.make_node("DequantizeLinear", ["w8", "w_scale", "zero"], ["w"]),
        *graph.node,
    ]
    _save(nodes, weights, [size.dim_value for size in graph.input[0].type.tensor_type.shape.dim], path)
