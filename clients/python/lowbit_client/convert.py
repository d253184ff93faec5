"""Turns lists and arrays into the types that the server expects, when nothing is lost but float precision."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lowbit_client.codec import DATATYPES, DTYPES
from lowbit_client.codes import parameters_of
from lowbit_client.errors import InvalidInputError
from lowbit_client.replies import Array


def convert(name: str, value: ArrayLike, datatype: str) -> Array:
    dtype = DTYPES[datatype]
    if dtype.hasobject:
        return _to_strings(name, value)
    array = _as_numbers(name, value)
    if array.dtype == dtype:
        return array
    _refuse_codes(name, value)
    if dtype.kind == "f":
        try:
            with np.errstate(all="ignore", over="raise"):
                return (array.astype(np.float64) if array.dtype.hasobject else array).astype(dtype)
        except (FloatingPointError, OverflowError):
            raise InvalidInputError(
                f"{name!r} has a value too large for {datatype}; keep within {np.finfo(dtype).max:.5g}."
            ) from None
    if array.dtype.kind == "f" and isinstance(value, list | tuple):
        array = np.array(value, object)  # one float in a list would cost its large integers their last digits
    return _to_integers(name, array, dtype)


def as_floats(name: str, value: ArrayLike) -> Array:
    """Floats keep their width, so that the server rounds them once. Other numbers become float64."""
    _refuse_codes(name, value)
    array = _as_numbers(name, value)
    return convert(name, array, DATATYPES.get(array.dtype, "FP64") if array.dtype.kind == "f" else "FP64")


def fp8_format_of(value: object) -> str | None:
    """The format of an ml_dtypes fp8 array."""
    name = value.dtype.name if isinstance(value, np.ndarray | np.generic) else ""
    return name.removeprefix("float8_") if name.startswith("float8_") else None


def _refuse_codes(name: str, value: ArrayLike) -> None:
    if parameters := parameters_of(value):
        raise InvalidInputError(
            f"{name!r} holds {parameters['format']} codes, which are not the numbers that they stand for;"
            " pass what dequantize returns for them."
        )


def _as_numbers(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"{name!r} is not an array ({error}); pass rows of equal length.") from error
    if array.dtype.hasobject:
        if all(isinstance(element, int | float | np.integer | np.floating) for element in array.flat):
            return array
    elif array.dtype.isbuiltin != 2 and array.dtype.kind in "biuf":
        return array.astype(array.dtype.newbyteorder("<"), copy=False)
    elif np.can_cast(array.dtype, np.float32):  # the types that ml_dtypes adds, such as bfloat16
        return array.astype(np.float32)
    raise InvalidInputError(f"{name!r} holds something other than real numbers; pass those, in equal rows.")


def _to_integers(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if array.dtype.hasobject:
        whole = all(abs(element) < math.inf and element == int(element) for element in array.flat)
    else:
        whole = array.dtype.kind != "f" or bool((np.isfinite(array) & (array == np.trunc(array))).all())
    if not whole or (array.size and not low <= int(array.min()) <= int(array.max()) <= high):
        raise InvalidInputError(
            f"{name!r} has a value that {DATATYPES[dtype]} cannot hold; pass whole numbers from {low} to"
            f" {high}."
        )
    return array.astype(dtype)


def _to_strings(name: str, value: ArrayLike) -> Array:
    array = np.array(value, object)
    try:
        texts = [(item if isinstance(item, bytes) else str.encode(item)).decode() for item in array.flat]
    except (TypeError, UnicodeError):
        raise InvalidInputError(f"{name!r} is BYTES; pass text or UTF-8 bytes, in equal rows.") from None
    return np.array(texts, object).reshape(array.shape)
