"""The three built-in models. Each is ordinary ONNX, compiled as any other."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from lowbit.compiler.frontend.arrays import BARE
from lowbit.compiler.job import Job
from lowbit.compiler.options import Options, parse_options
from lowbit.compiler.pipeline import run_job
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Value
from lowbit.formats.casts.fp8 import LOG2_SCALES, checked_log2_scale, from_fp8, to_fp8
from lowbit.formats.casts.groups import group_dequantize
from lowbit.report.data import Report

Arrays = Mapping[str, np.ndarray]
_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_MOST_WEIGHT_VALUES = 1 << 28


@dataclass(frozen=True)
class Example:
    model: onnx.ModelProto
    options: Options
    preset_values: dict[str, Value] = field(default_factory=dict)
    variable_bounds: dict[str, tuple[int, int]] = field(default_factory=dict)

    def compile(self, output: Path) -> Report:
        return run_job(
            Job(
                self.model,
                output,
                self.options,
                preset_values=self.preset_values,
                variable_bounds=self.variable_bounds,
            )
        )


def conv_gelu(
    *,
    weights: Arrays | None,
    batch: int | None,
    in_channels: int,
    out_channels: int,
    image: tuple[int, int],
    kernel: tuple[int, int],
    strides: tuple[int, int],
    padding: tuple[int, int],
    dilations: tuple[int, int],
    groups: int,
    log2_scale: int,
    fp8_format: str,
    placement: str,
    seed: int,
) -> Example:
    """y = gelu_tanh(fp16(conv(fp8(x), W) * 2^log2_scale)). Given weights decide the channels and kernel."""
    if weights is None:
        if in_channels % groups:
            raise InvalidInputError(f"{groups} groups do not divide {in_channels} input channels.")
        uniform = np.random.default_rng(seed).random(
            _fitting(out_channels, in_channels // groups, *kernel), np.float32
        )
        w: np.ndarray = to_fp8(uniform, fp8_format).view(np.uint8)
    else:
        w = _the_weight(weights, rank=4)
    presets = {"W": Value({"x": w}, 0)} if w.dtype == np.uint8 else {}
    w = from_fp8(w, format=fp8_format) if presets else w.astype(np.float32)
    if len(w) % groups:
        raise InvalidInputError(f"{groups} groups do not divide the {len(w)} output channels of W.")
    size = [
        (image[axis] + 2 * padding[axis] - (w.shape[2 + axis] - 1) * dilations[axis] - 1) // strides[axis] + 1
        for axis in range(2)
    ]
    if min(size) < 1:
        raise InvalidInputError(
            f"The kernel does not fit an image of {list(image)}; pad or enlarge the image."
        )
    window = {"strides": strides, "pads": padding * 2, "dilations": dilations, "group": groups}
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=_FLOAT),
        helper.make_node("Conv", ["wide", "W"], ["sums"], name="conv", **window),  # type: ignore[arg-type]
        helper.make_node("Pow", ["two", "log2_scale"], ["factor"]),
        helper.make_node("Mul", ["sums", "factor"], ["scaled"]),
        helper.make_node("Cast", ["scaled"], ["half"], to=_HALF),
        helper.make_node("Cast", ["half"], ["rounded"], to=_FLOAT),
        helper.make_node("Gelu", ["rounded"], ["activated"], approximate="tanh"),
        helper.make_node("Cast", ["activated"], ["y"], to=_HALF),
    ]
    constants: Arrays = {
        "W": w,
        "two": np.array(2, np.float32),
        "log2_scale": np.array(checked_log2_scale(log2_scale), np.int32),
    }
    rows = batch or "batch"
    model = _model(
        nodes, _HALF, {"x": [rows, w.shape[1] * groups, *image]}, {"y": [rows, len(w), *size]}, constants
    )
    options = parse_options(
        precision="fp8",
        fp8_format=fp8_format,
        activations="fp8",
        variable={"W": placement, "log2_scale": placement},
    )
    return Example(model, options, presets, {"log2_scale": (LOG2_SCALES[0], LOG2_SCALES[-1])})


def matmul_add(*, batch: int | None, channels: int, rows: int, depth: int, columns: int) -> Example:
    """B = X @ Y + A."""
    lead: list[int | str] = [batch or "batch", channels]
    inputs = {"X": [*lead, rows, depth], "Y": [*lead, depth, columns], "A": [*lead, rows, columns]}
    nodes = [
        helper.make_node("MatMul", ["X", "Y"], ["product"]),
        helper.make_node("Add", ["product", "A"], ["B"]),
    ]
    return Example(
        _model(nodes, _FLOAT, inputs, {"B": inputs["A"]}, {}, opset=11), parse_options(precision="fp16")
    )


def int4_linear(
    *,
    weights: Arrays | None,
    in_features: int,
    out_features: int,
    group_size: int,
    exact: bool,
    placement: str,
    seed: int,
) -> Example:
    """y = x @ W.T. Given weights decide the shape, and compressed ones the group size too."""
    presets = {}
    if weights is None:
        w = (
            np.random.default_rng(seed).standard_normal(_fitting(out_features, in_features), np.float32)
            / in_features**0.5
        )
    elif "packed" in weights:
        if not {"scale", "bias"} <= weights.keys():
            raise InvalidInputError(
                f"The weights have {list(weights)}; packed needs scale and bias beside it."
            )
        w = group_dequantize(weights["packed"], weights["scale"], weights["bias"])
        types = {"packed": np.uint16, "scale": np.float16, "bias": np.float16}
        presets["W"] = Value({name: weights[name].astype(dtype) for name, dtype in types.items()})
        group_size = weights["packed"].shape[-1] * 4
    else:
        w = _the_weight(weights, rank=2)
    nodes = [helper.make_node("Gemm", ["x", "W"], ["y"], name="linear", transB=1)]
    model = _model(
        nodes, _FLOAT, {"x": ["batch", w.shape[1]]}, {"y": ["batch", len(w)]}, {"W": w.astype(np.float32)}
    )
    return Example(
        model,
        parse_options(precision="int4", group_size=group_size, exact=exact, variable={"W": placement}),
        presets,
    )


def _fitting(*shape: int) -> tuple[int, ...]:
    if math.prod(shape) > _MOST_WEIGHT_VALUES:
        raise InvalidInputError(f"W of {list(shape)} is too large; an example holds at most 2^28 values.")
    return shape


def _the_weight(weights: Arrays, rank: int) -> np.ndarray:
    name = "W" if "W" in weights or len(weights) != 1 else next(iter(weights), BARE)
    if name not in weights:
        raise InvalidInputError(f"The weights have {list(weights)}; save the one to use as W.")
    w = weights[name]
    if w.dtype == "V1" and rank == 4:  # NumPy saves an fp8 array as bytes of no type.
        w = w.view(np.uint8)
    if w.ndim != rank or not w.size or w.dtype.kind not in "fiu":
        raise InvalidInputError(
            f"W is {w.dtype} {list(w.shape)}; it must hold numbers, in {rank} dimensions."
        )
    return w


def _model(
    nodes: list[onnx.NodeProto],
    dtype: int,
    inputs: Mapping[str, Sequence[int | str]],
    outputs: Mapping[str, Sequence[int | str]],
    constants: Arrays,
    opset: int = 20,
) -> onnx.ModelProto:
    sources, results = (
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in each.items()]
        for each in (inputs, outputs)
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "example", sources, results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
