"""A variable's value in its two forms: the tensors that users exchange, and the bytes that a model reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lowbit.bundle.manifest import VariableSpec
from lowbit.errors import InvalidInputError
from lowbit.formats.fp8 import FP8_FORMATS, checked_log2_scale, to_fp8
from lowbit.formats.groups import pack_codes, unpack_codes
from lowbit.formats.scale import select_scale
from lowbit.kernels.layout import pack, packed_bytes, unpack
from lowbit.kernels.matrix import Encoding, Matrix, quantize

Forms = dict[str, tuple[np.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class Value:
    """``packed``, ``scale`` and ``bias`` for int4; otherwise one tensor, ``x``, in the logical shape."""

    tensors: Mapping[str, np.ndarray]
    log2_scale: int | None = None
    """For fp8: the model computes with ``from_fp8(x, log2_scale=-log2_scale)``."""


def stored_bytes(spec: VariableSpec) -> int:
    if spec.axes is None:
        return math.prod(spec.shape) * np.dtype(spec.format).itemsize
    return packed_bytes(_encoding(spec), *_matrix_shape(spec))


def as_feed(spec: VariableSpec, stored: memoryview | bytes | np.ndarray) -> np.ndarray:
    """What the graph takes for this variable: a view of the stored bytes."""
    data = np.frombuffer(stored, np.uint8)
    return data.view(spec.format).reshape(spec.shape) if spec.axes is None else data


def tensor_forms(spec: VariableSpec) -> Forms:
    """The type and shape of each tensor that a read returns."""
    if spec.format == "int4":
        columns, depth = _matrix_shape(spec)
        groups = (columns, -(-depth // spec.group_size))
        half = (np.dtype(np.float16), (*groups, 1))
        return {"packed": (np.dtype(np.uint16), (*groups, spec.group_size // 4)), "scale": half, "bias": half}
    dtype = "uint8" if spec.format in FP8_FORMATS else "float16" if spec.format == "fp16" else spec.format
    return {"x": (np.dtype(dtype), spec.shape)}


def load_value(spec: VariableSpec, stored: memoryview | bytes | np.ndarray) -> Value:
    """Exactly what was stored."""
    feed = as_feed(spec, stored)
    if spec.axes is None:
        return Value({"x": feed})
    matrix = unpack(feed, _encoding(spec), *_matrix_shape(spec))
    if spec.format == "int4":
        packed = pack_codes(matrix.codes).reshape(tensor_forms(spec)["packed"][1])
        return Value({"packed": packed, "scale": matrix.scale, "bias": matrix.bias})
    ordered = matrix.codes[:, : matrix.depth].reshape([spec.shape[axis] for axis in spec.axes])
    x = np.ascontiguousarray(ordered.transpose(np.argsort(spec.axes)))
    return Value({"x": x}, None if spec.format == "fp16" else int(matrix.log2_scale[0, 0]))


def store_value(spec: VariableSpec, value: Value) -> np.ndarray:
    """The bytes for a value in the variable's own form, or for floats ``x``, which are rounded to it."""
    if value.log2_scale is not None and spec.format not in FP8_FORMATS:
        raise InvalidInputError(f"Variable {spec.name!r} is {spec.format}, which has no log2_scale; omit it.")
    forms, x = tensor_forms(spec), value.tensors.get("x")
    given = {name: (tensor.dtype, tensor.shape) for name, tensor in value.tensors.items()}
    takes_floats = spec.axes is not None or forms["x"][0].kind == "f"
    if given != forms:
        if not (
            takes_floats and x is not None and given == {"x": (x.dtype, spec.shape)} and x.dtype.kind == "f"
        ):
            alternative = f", or floats {list(spec.shape)}" if takes_floats else ""
            raise InvalidInputError(
                f"Variable {spec.name!r} takes {_describe(forms)}{alternative}, but got {_describe(given)}."
            )
        if spec.format == "int4":
            return pack(quantize(_as_matrix(spec, x), _encoding(spec)))
        value = _rounded(spec, x, value.log2_scale)
    return _plain_bytes(spec, value.tensors["x"]) if spec.axes is None else pack(_matrix(spec, value))


def _rounded(spec: VariableSpec, x: np.ndarray, log2_scale: int | None) -> Value:
    if spec.format in FP8_FORMATS:
        log2_scale = select_scale(x, spec.format).log2_scale if log2_scale is None else log2_scale
        rounded = to_fp8(x, spec.format, log2_scale)
    else:
        with np.errstate(over="ignore"):
            rounded = x.astype(tensor_forms(spec)["x"][0])
    if (np.isfinite(x) & ~np.isfinite(rounded)).any():
        fix = "scale them down" if log2_scale is None else "lower log2_scale or omit it"
        raise InvalidInputError(f"The values for variable {spec.name!r} overflow {spec.format}; {fix}.")
    return Value({"x": rounded if log2_scale is None else rounded.view(np.uint8)}, log2_scale)


def _plain_bytes(spec: VariableSpec, x: np.ndarray) -> np.ndarray:
    if spec.bounds and ((x < spec.bounds[0]) | (x > spec.bounds[1])).any():
        raise InvalidInputError(f"Variable {spec.name!r} must lie from {spec.bounds[0]} to {spec.bounds[1]}.")
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _matrix(spec: VariableSpec, value: Value) -> Matrix:
    encoding, (columns, depth), tensors = _encoding(spec), _matrix_shape(spec), value.tensors
    if spec.format == "int4":
        if not (np.isfinite(tensors["scale"]).all() and np.isfinite(tensors["bias"]).all()):
            raise InvalidInputError(f"The scale and bias of variable {spec.name!r} must be finite.")
        codes = unpack_codes(tensors["packed"]).reshape(columns, -1)
        return Matrix(encoding, depth, codes, scale=tensors["scale"], bias=tensors["bias"])
    codes = np.pad(_as_matrix(spec, tensors["x"]), ((0, 0), (0, encoding.padded(depth) - depth)))
    scales = np.full((columns, 1), checked_log2_scale(value.log2_scale or 0), np.int8)
    return Matrix(encoding, depth, codes, log2_scale=scales)


def _encoding(spec: VariableSpec) -> Encoding:
    return Encoding(spec.format, spec.group_size)


def _matrix_shape(spec: VariableSpec) -> tuple[int, int]:
    columns, *features = (spec.shape[axis] for axis in spec.axes or ())
    return columns, math.prod(features)


def _as_matrix(spec: VariableSpec, x: np.ndarray) -> np.ndarray:
    return x.transpose(spec.axes).reshape(_matrix_shape(spec))


def _describe(forms: Forms) -> str:
    return ", ".join(f"{name} {dtype} {list(shape)}" for name, (dtype, shape) in forms.items()) or "nothing"
