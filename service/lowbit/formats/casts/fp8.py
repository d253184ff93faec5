"""The four fp8 formats, and casts to and from them with a power-of-two scale.

A cast is a table look-up. Each value is first reduced to a 16-bit *key*, which keeps all that rounding to
fp8 depends on, so the result is rounded once whatever the source type and the version of ml_dtypes.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lowbit.errors import InvalidInputError
from lowbit.formats.casts.arguments import Floats, as_array, as_codes, as_floats, as_integer

LOG2_SCALES = range(-32, 32)
_CHUNK_VALUES = 1 << 16  # Small enough that the temporaries stay in cache.


@dataclass(frozen=True)
class Fp8Format:
    """An 8-bit float type of ml_dtypes."""

    name: str
    dtype: np.dtype[Any]

    @functools.cached_property
    def values(self) -> NDArray[np.float32]:
        """The value of each of the 256 codes."""
        values = np.arange(256, dtype=np.uint8).view(self.dtype).astype(np.float32)
        values.flags.writeable = False
        return values

    @functools.cached_property
    def largest(self) -> float:
        """The largest finite value."""
        return float(self.values[np.isfinite(self.values)].max())


FP8_FORMATS = {
    name: Fp8Format(name, np.dtype(getattr(ml_dtypes, f"float8_{name}")))
    for name in ("e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2")
}
DEFAULT_FP8_FORMATS = ("e4m3fnuz", "e5m2fnuz")  # More mantissa bits first, since the first wins a tie.
_ALIASES = {"float8_143": "e4m3fnuz", "float8_152": "e5m2fnuz"}


def fp8_format(name: str) -> Fp8Format:
    """Look a format up by its name or alias."""
    names = [*FP8_FORMATS, *_ALIASES]
    if not isinstance(name, str) or name not in names:
        raise InvalidInputError(f"{name!r} is not an fp8 format; use one of {', '.join(names)}.")
    return FP8_FORMATS[_ALIASES.get(name, name)]


def to_fp8(
    x: ArrayLike, format: str = "e4m3fnuz", log2_scale: int = 0, nan_on_overflow: bool = True
) -> NDArray[Any]:
    """Round `x * 2**log2_scale` to the nearest fp8 value, ties to even, giving an ml_dtypes array.

    A finite value that overflows becomes NaN if `nan_on_overflow` is true, and the largest value if not.
    Infinity becomes NaN either way. `e5m2` has an infinity, and gives that instead of NaN in both cases.
    """
    fmt = fp8_format(format)
    if not isinstance(nan_on_overflow, bool | np.bool_ | int):
        raise InvalidInputError(f"nan_on_overflow is {nan_on_overflow!r}; pass true or false.")
    table = _code_table(fmt, checked_log2_scale(log2_scale), saturate=not nan_on_overflow)
    return _look_up(as_floats(x, "x"), table).view(fmt.dtype)


def from_fp8(
    x: ArrayLike, dtype: DTypeLike = np.float32, log2_scale: int = 0, format: str | None = None
) -> Floats:
    """Return `x * 2**log2_scale` as `dtype`. `x` is an fp8 array, or raw bytes of the given `format`."""
    codes, fmt = _codes_and_format(as_array(x, "x"), format)
    with np.errstate(all="ignore"):
        values = np.ldexp(fmt.values, checked_log2_scale(log2_scale)).astype(_float_type(dtype))
    return np.asarray(values[codes])


def encode(x: Floats, fmt: Fp8Format) -> NDArray[np.uint8]:
    """The codes of values that are already scaled. Finite values saturate."""
    return _look_up(x, _code_table(fmt, 0, saturate=True))


def checked_log2_scale(log2_scale: object) -> int:
    value = as_integer(log2_scale, "log2_scale")
    if value not in LOG2_SCALES:
        raise InvalidInputError(f"log2_scale is {value}; pass an integer from -32 to 31.")
    return value


def chunks(x: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Consecutive pieces of `x`, flattened. They are views if `x` is contiguous."""
    flat = x.reshape(-1)
    return (flat[start : start + _CHUNK_VALUES] for start in range(0, flat.size, _CHUNK_VALUES))


def rounding_keys(x: Floats) -> NDArray[np.uint32]:
    """The top 16 bits of each value as a float32, the last of them set if anything was dropped.

    This is rounding to odd: it leaves a value on the same side of every fp8 value and of every midpoint
    between two, at any scale.
    """
    with np.errstate(all="ignore"):
        single = x.astype(np.float32, copy=False)
        bits = single.view(np.uint32)
        if x.dtype == np.float64:
            # Undo a rounding away from zero, which includes an overflow, and mark any rounding.
            bits = (bits - (np.abs(single) > np.abs(x))) | (single != x)
    keys: NDArray[np.uint32] = bits & np.uint32(0xFFFF)
    keys += 0xFFFF
    keys |= bits
    keys >>= 16
    return keys


def key_values(keys: NDArray[np.integer[Any]]) -> NDArray[np.float64]:
    """A representative value for each key: it rounds to fp8 as every value with that key does."""
    with np.errstate(invalid="ignore"):
        return (keys.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


@functools.lru_cache(maxsize=64)
def _code_table(fmt: Fp8Format, log2_scale: int, saturate: bool) -> NDArray[np.uint8]:
    scaled = np.ldexp(key_values(np.arange(1 << 16)), log2_scale)
    with np.errstate(all="ignore"):
        if saturate:
            scaled = np.where(np.isfinite(scaled), scaled.clip(-fmt.largest, fmt.largest), scaled)
        return scaled.astype(np.float32).astype(fmt.dtype).view(np.uint8)


def _look_up(x: Floats, table: NDArray[np.uint8]) -> NDArray[np.uint8]:
    codes = np.empty(x.shape, np.uint8)
    for values, out in zip(chunks(x), chunks(codes), strict=True):
        table.take(rounding_keys(values), out=out, mode="wrap")
    return codes


def _codes_and_format(x: NDArray[Any], name: str | None) -> tuple[NDArray[np.uint8], Fp8Format]:
    named = None if name is None else fp8_format(name)
    for fmt in FP8_FORMATS.values():
        if x.dtype == fmt.dtype:
            if named not in (None, fmt):
                raise InvalidInputError(f"x is {fmt.name} but format is {name!r}; leave format out.")
            return x.view(np.uint8), fmt
    if named is None:
        raise InvalidInputError(f"x has type {x.dtype}; pass an fp8 array, or uint8 codes and their format.")
    return as_codes(x, np.uint8, "x"), named


def _float_type(dtype: DTypeLike) -> np.dtype[np.floating[Any]]:
    problem = InvalidInputError(f"dtype is {dtype!r}; use float16, float32 or float64.")
    try:
        resolved: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError) as error:
        raise problem from error
    if resolved not in (np.float16, np.float32, np.float64):
        raise problem
    return resolved
