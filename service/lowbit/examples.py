"""The three built-in models. Each function takes the options of its ``lowbit example`` command."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from lowbit.compiler.frontend.arrays import BARE, read_arrays
from lowbit.compiler.options import parse_options
from lowbit.compiler.pipeline import CompileRequest
from lowbit.compiler.quantization.plan import Preset
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Value
from lowbit.formats.casts.fp8 import LOG2_SCALES, checked_log2_scale, from_fp8, to_fp8
from lowbit.formats.casts.groups import group_dequantize

Arrays = Mapping[str, np.ndarray]
_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_MOST_WEIGHT_VALUES = 1 << 28


def conv_gelu(
    *,
    weights: Path | None,
    batch: int | None,
    in_channels: int,
    out_channels: int,
    height: int,
    width: int,
    kernel: str,
    stride: str,
    padding: str,
    dilation: str,
    groups: int,
    log2_scale: int,
    fp8_format: str,
    placement: str,
    seed: int,
) -> CompileRequest:
    """y = gelu_tanh(fp16(conv(fp8(x), W) * 2^log2_scale)). Given weights decide the channels and kernel."""
    image, window, pads = (height, width), _pair("--kernel", kernel), _pair("--padding", padding, least=0)
    strides, dilations = _pair("--stride", stride), _pair("--dilation", dilation)
    if weights is None:
        if in_channels % groups:
            raise InvalidInputError(f"{groups} groups do not divide {in_channels} input channels.")
        uniform = np.random.default_rng(seed).random(
            _checked_size(out_channels, in_channels // groups, *window), np.float32
        )
        w: np.ndarray = to_fp8(uniform, fp8_format).view(np.uint8)
    else:
        w = _the_weight(read_arrays(weights), rank=4)
    codes = Value({"x": w}, 0) if w.dtype == np.uint8 else None
    presets = {"W": Preset(codes), "log2_scale": Preset(bounds=(LOG2_SCALES[0], LOG2_SCALES[-1]))}
    w = from_fp8(w, format=fp8_format) if codes else w.astype(np.float32)
    if len(w) % groups:
        raise InvalidInputError(f"{groups} groups do not divide the {len(w)} output channels of W.")
    size = [
        (image[axis] + 2 * pads[axis] - (w.shape[2 + axis] - 1) * dilations[axis] - 1) // strides[axis] + 1
        for axis in range(2)
    ]
    if min(size) < 1:
        raise InvalidInputError(
            f"The kernel does not fit an image of {list(image)}; pad or enlarge the image."
        )
    geometry = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=_FLOAT),
        helper.make_node("Conv", ["wide", "W"], ["sums"], name="conv", **geometry),  # type: ignore[arg-type]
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
    return CompileRequest(model, options, presets=presets)


def matmul_add(*, batch: int | None, channels: int, rows: int, depth: int, columns: int) -> CompileRequest:
    """B = X @ Y + A."""
    lead: list[int | str] = [batch or "batch", channels]
    inputs = {"X": [*lead, rows, depth], "Y": [*lead, depth, columns], "A": [*lead, rows, columns]}
    nodes = [
        helper.make_node("MatMul", ["X", "Y"], ["product"]),
        helper.make_node("Add", ["product", "A"], ["B"]),
    ]
    return CompileRequest(
        _model(nodes, _FLOAT, inputs, {"B": inputs["A"]}, {}, opset=11), parse_options(precision="fp16")
    )


def int4_linear(
    *,
    weights: Path | None,
    in_features: int,
    out_features: int,
    group_size: int,
    exact: bool,
    placement: str,
    seed: int,
) -> CompileRequest:
    """y = x @ W.T. Given weights decide the shape, and compressed ones the group size too."""
    presets = {}
    if weights is None:
        shape = _checked_size(out_features, in_features)
        w = np.random.default_rng(seed).standard_normal(shape, np.float32) / in_features**0.5
    elif "packed" in (arrays := read_arrays(weights)):
        if not {"scale", "bias"} <= arrays.keys():
            raise InvalidInputError(
                f"The weights have {list(arrays)}; packed needs scale and bias beside it."
            )
        w = group_dequantize(arrays["packed"], arrays["scale"], arrays["bias"])
        types = {"packed": np.uint16, "scale": np.float16, "bias": np.float16}
        presets["W"] = Preset(Value({name: arrays[name].astype(dtype) for name, dtype in types.items()}))
        group_size = arrays["packed"].shape[-1] * 4
    else:
        w = _the_weight(arrays, rank=2)
    nodes = [helper.make_node("Gemm", ["x", "W"], ["y"], name="linear", transB=1)]
    model = _model(
        nodes, _FLOAT, {"x": ["batch", w.shape[1]]}, {"y": ["batch", len(w)]}, {"W": w.astype(np.float32)}
    )
    options = parse_options(precision="int4", group_size=group_size, exact=exact, variable={"W": placement})
    return CompileRequest(model, options, presets=presets)


def _pair(option: str, text: str, least: int = 1) -> tuple[int, int]:
    parts = [part.strip() for part in text.replace("x", ",").split(",")]
    if len(parts) > 2 or not all(part.isdecimal() and int(part) >= least for part in parts):
        raise InvalidInputError(
            f"{option} is {text!r}; give one or two integers of at least {least}, as in 3,3."
        )
    return int(parts[0]), int(parts[-1])


def _checked_size(*shape: int) -> tuple[int, ...]:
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
