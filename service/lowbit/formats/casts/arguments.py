"""Checks that turn a caller's arguments into the arrays and integers that the formats work on."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowbit.errors import InvalidInputError

Floats = NDArray[np.floating[Any]]
Code = TypeVar("Code", np.int8, np.uint8, np.uint16)


def as_array(x: ArrayLike, name: str) -> NDArray[Any]:
    try:
        return np.asarray(x)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"{name} is not an array; pass numbers in rows of equal length.") from error


def as_floats(x: ArrayLike, name: str) -> Floats:
    """Return `x` in the narrowest of float16, float32 and float64 that its type fits."""
    array = as_array(x, name)
    for dtype in (np.float16, np.float32, np.float64):
        if np.can_cast(array.dtype, dtype):
            return array.astype(dtype, copy=False)
    raise InvalidInputError(f"{name} has type {array.dtype}; pass float16, float32 or float64 numbers.")


def as_codes(x: ArrayLike, dtype: type[Code], name: str) -> NDArray[Code]:
    """Return `x` as `dtype`, refusing anything but integers that it holds."""
    array, least, largest = as_array(x, name), np.iinfo(dtype).min, np.iinfo(dtype).max
    if array.dtype != dtype and array.size:
        if array.dtype.kind not in "iu":
            raise InvalidInputError(f"{name} has type {array.dtype}; pass {np.dtype(dtype)} values.")
        if array.min() < least or array.max() > largest:
            raise InvalidInputError(
                f"{name} has values outside {least} to {largest}; pass {np.dtype(dtype)}."
            )
    return array.astype(dtype, copy=False)


def as_integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InvalidInputError(f"{name} is {value!r}; pass an integer.")
    return int(value)


def check_no_overflow(
    x: NDArray[Any], rounded: NDArray[Any], variable: str, format: str, fix: str = "scale them down"
) -> None:
    if (np.isfinite(x) & ~np.isfinite(rounded)).any():
        raise InvalidInputError(f"The values for variable {variable!r} overflow {format}; {fix}.")
