"""Converts a variable's value between the tensors that users exchange and the bytes that a model reads."""

import math
from collections.abc import Callable

import numpy as np

from lowbit.bundle.manifest import VariableSpec
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format, Forms
from lowbit.formats.base import Value as Value
from lowbit.formats.casts.arguments import check_no_overflow
from lowbit.formats.registry import find_format


def weight_format(spec: VariableSpec) -> Format | None:
    """None for a plain array, even if its element type has the name of a weight format."""
    return None if spec.axes is None else find_format(spec.format, spec.group_size)


def stored_bytes(spec: VariableSpec) -> int:
    if format := weight_format(spec):
        return format.packed_bytes(*_matrix_shape(spec))
    return math.prod(spec.shape) * np.dtype(spec.format).itemsize


def as_feed(spec: VariableSpec, stored: memoryview | bytes | np.ndarray) -> np.ndarray:
    """The graph's input for this variable: a view of the stored bytes."""
    data = np.frombuffer(stored, np.uint8)
    return data.view(spec.format).reshape(spec.shape) if spec.axes is None else data


def tensor_forms(spec: VariableSpec) -> Forms:
    """The type and shape of each tensor that a read returns."""
    if (format := weight_format(spec)) is None:
        return {"x": (np.dtype(spec.format), spec.shape)}
    forms = format.value_forms(*_matrix_shape(spec))
    return {name: (dtype, spec.shape if name == "x" else shape) for name, (dtype, shape) in forms.items()}


def load_value(spec: VariableSpec, stored: memoryview | bytes | np.ndarray) -> Value:
    """The value that these bytes hold, bit for bit."""
    feed, axes = as_feed(spec, stored), spec.axes or ()
    if (format := weight_format(spec)) is None:
        return Value({"x": feed})
    value, ordered = format.to_value(format.unpack(feed, *_matrix_shape(spec))), [spec.shape[i] for i in axes]
    return _map_x(value, lambda x: np.ascontiguousarray(x.reshape(ordered).transpose(np.argsort(axes))))


def store_value(spec: VariableSpec, value: Value) -> np.ndarray:
    """The bytes for a value in the variable's own form, or for floats ``x``, which are rounded to it."""
    format = weight_format(spec)
    if value.log2_scale is not None and not (format and format.has_log2_scale):
        raise InvalidInputError(f"Variable {spec.name!r} is {spec.format}, which has no log2_scale; omit it.")
    forms, given = tensor_forms(spec), {name: (x.dtype, x.shape) for name, x in value.tensors.items()}
    takes_floats = format is not None or forms["x"][0].kind == "f"
    is_floats = [(name, dtype.kind, shape) for name, (dtype, shape) in given.items()] == [
        ("x", "f", spec.shape)
    ]
    if given != forms and not (takes_floats and is_floats):
        alternative = f", or floats {list(spec.shape)}" if takes_floats else ""
        raise InvalidInputError(
            f"Variable {spec.name!r} takes {_describe(forms)}{alternative}, but got {_describe(given)}."
        )
    if format is None:
        return _plain_bytes(spec, value.tensors["x"])
    columns, depth = _matrix_shape(spec)
    value = _map_x(value, lambda x: x.transpose(spec.axes).reshape(columns, depth))
    if given == forms:
        return format.from_value(value, depth, spec.name).pack()
    return format.from_floats(value.tensors["x"], value.log2_scale, spec.name).pack()


def _plain_bytes(spec: VariableSpec, x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        typed = x.astype(spec.format, copy=False)
    check_no_overflow(x, typed, spec.name, spec.format)
    if spec.bounds and ((typed < spec.bounds[0]) | (typed > spec.bounds[1])).any():
        raise InvalidInputError(f"Variable {spec.name!r} must lie from {spec.bounds[0]} to {spec.bounds[1]}.")
    return np.ascontiguousarray(typed).reshape(-1).view(np.uint8)


def _map_x(value: Value, change: Callable[[np.ndarray], np.ndarray]) -> Value:
    return Value(
        {name: change(x) if name == "x" else x for name, x in value.tensors.items()}, value.log2_scale
    )


def _matrix_shape(spec: VariableSpec) -> tuple[int, int]:
    columns, *features = (spec.shape[axis] for axis in spec.axes or ())
    return columns, math.prod(features)


def _describe(forms: Forms) -> str:
    return ", ".join(f"{name} {dtype} {list(shape)}" for name, (dtype, shape) in forms.items()) or "nothing"
