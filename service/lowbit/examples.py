"""The built-in models. Each function takes the options of its ``lowbit example`` command."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

from lowbit.compiler.frontend.arrays import BARE, read_arrays
from lowbit.compiler.options import parse_options
from lowbit.compiler.pipeline import CompileRequest
from lowbit.compiler.quantization.plan import Preset
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Value
from lowbit.formats.casts.fp8 import LOG2_SCALES, checked_log2_scale, from_fp8, to_fp8
from lowbit.formats.casts.groups import group_dequantize
from lowbit.formats.casts.int8 import from_int8

Arrays = Mapping[str, np.ndarray]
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
    constants: Arrays = {
        "W": w,
        "two": np.array(2, np.float32),
        "log2_scale": np.array(checked_log2_scale(log2_scale), np.int32),
    }
    rows = batch or "batch"
    x, y = _type("float16", rows, w.shape[1] * groups, *image), _type("float16", rows, len(w), *size)
    geometry = f"dilations={[*dilations]}, group={groups}, pads={[*pads, *pads]}, strides={[*strides]}"
    text = f"""({x} x) => ({y} y) {{
        wide = Cast<to=1>(x)
        [conv] sums = Conv<{geometry}>(wide, W)
        factor = Pow(two, log2_scale)
        scaled = Mul(sums, factor)
        half = Cast<to=10>(scaled)
        rounded = Cast<to=1>(half)
        activated = Gelu<approximate="tanh">(rounded)
        y = Cast<to=10>(activated)
    }}"""
    variables = dict.fromkeys(presets, placement)
    options = parse_options(precision="fp8", fp8_format=fp8_format, activations="fp8", variable=variables)
    return CompileRequest(_model(text, constants), options, presets=presets)


def matmul_add(*, batch: int | None, channels: int, rows: int, depth: int, columns: int) -> CompileRequest:
    """B = X @ Y + A."""
    sizes = (rows, depth), (depth, columns), (rows, columns)
    x, y, b = (_type("float", batch or "batch", channels, *each) for each in sizes)
    text = f"({x} X, {y} Y, {b} A) => ({b} B) {{ product = MatMul(X, Y)  B = Add(product, A) }}"
    return CompileRequest(_model(text, {}, opset=11), parse_options(precision="fp16"))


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
        w = _random_matrix(out_features, in_features, seed)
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
    options = parse_options(precision="int4", group_size=group_size, exact=exact, variable={"W": placement})
    return CompileRequest(_linear(w), options, presets=presets)


def int8_linear(
    *, weights: Path | None, in_features: int, out_features: int, exact: bool, placement: str, seed: int
) -> CompileRequest:
    """y = x @ W.T. Given weights decide the shape."""
    presets = {}
    if weights is None:
        w = _random_matrix(out_features, in_features, seed)
    elif "codes" in (arrays := read_arrays(weights)):
        if "scale" not in arrays:
            raise InvalidInputError(f"The weights have {list(arrays)}; codes needs scale beside it.")
        w = _the_weight({"W": from_int8(arrays["codes"], arrays["scale"])}, rank=2)
        types = {"codes": np.int8, "scale": np.float16}
        presets["W"] = Preset(Value({name: arrays[name].astype(dtype) for name, dtype in types.items()}))
    else:
        w = _the_weight(arrays, rank=2)
    options = parse_options(precision="int8", exact=exact, variable={"W": placement})
    return CompileRequest(_linear(w), options, presets=presets)


def _random_matrix(out_features: int, in_features: int, seed: int) -> np.ndarray:
    shape = _checked_size(out_features, in_features)
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32) / in_features**0.5)


def _linear(w: np.ndarray) -> onnx.ModelProto:
    y, x = (_type("float", "batch", size) for size in w.shape)
    return _model(f"({x} x) => ({y} y) {{ [linear] y = Gemm<transB=1>(x, W) }}", {"W": w.astype(np.float32)})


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


def _type(dtype: str, *shape: int | str) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def _model(graph: str, constants: Arrays, opset: int = 20) -> onnx.ModelProto:
    """``graph`` is in ONNX's text syntax."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> example {graph}')
    for node in model.graph.node:
        node.ClearField("domain")  # Empty, but it would count in the report's size of the source.
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model
