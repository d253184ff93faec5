"""Choose the power-of-two scale, and the format, at which fp8 loses least.

Values with the same rounding key round alike at every scale. So one pass sums the data by key, and the
exact error of each scale then follows from a few thousand sums.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowbit.errors import InvalidInputError
from lowbit.formats.casts import int8
from lowbit.formats.casts.arguments import Floats, as_floats
from lowbit.formats.casts.fp8 import (
    DEFAULT_FP8_FORMATS,
    Fp8Format,
    chunks,
    fp8_format,
    from_fp8,
    key_values,
    rounding_keys,
    to_fp8,
)

_SEARCHED_LOG2_SCALES = np.arange(-31, 32)
_MAGNITUDE_KEYS = 1 << 15


@dataclass(frozen=True)
class ScaleChoice:
    """Encode with `to_fp8(x, format, log2_scale)` and decode with `-log2_scale` to get this `mse`."""

    format: str
    log2_scale: int
    mse: float


@dataclass(frozen=True)
class _Histogram:
    """The magnitudes of the data by rounding key, as offsets from each key's anchor."""

    keys: NDArray[np.intp]
    counts: NDArray[np.int64]
    offset_sums: NDArray[np.float64]
    offset_square_sum: float
    largest: float


def select_scale(x: ArrayLike, format: str | None = None, method: str = "mse") -> ScaleChoice:
    """Find the scale for `x` in `format`, or in the better of `e4m3fnuz` and `e5m2fnuz`.

    `mse` takes the lowest mean squared error among the scales that overflow nothing, and the middle scale
    among ties. `amax` takes the highest scale that keeps the largest magnitude within the format's range.
    `int8` has a scale for each group, which `to_int8` chooses: its `log2_scale` is 0, by either method.
    """
    if method not in ("mse", "amax"):
        raise InvalidInputError(f"method is {method!r}; use 'mse' or 'amax'.")
    if format == int8.NAME:
        return ScaleChoice(int8.NAME, 0, _int8_mse(as_floats(x, "x")))
    formats = [fp8_format(name) for name in (DEFAULT_FP8_FORMATS if format is None else [format])]
    histogram = _summarize(as_floats(x, "x"))
    choices = [choice for fmt in formats if (choice := _choose(histogram, fmt, method))]
    if not choices:
        names = " or ".join(fmt.name for fmt in formats)
        raise InvalidInputError(
            f"x reaches {histogram.largest:g}, which overflows {names} at every scale; rescale or clip it."
        )
    return min(choices, key=lambda choice: choice.mse)


def _int8_mse(x: Floats) -> float:
    if x.size == 0:
        raise InvalidInputError("x is empty; pass at least one value.")
    pairs = zip(chunks(x), chunks(int8.from_int8(*int8.to_int8(x))), strict=True)
    return sum(float(np.square(a.astype(np.float64) - b).sum()) for a, b in pairs) / x.size


@functools.cache
def _anchors() -> NDArray[np.float64]:
    """Each key's value rounded to four significant bits.

    No fp8 value is nearer at any scale, so squares expanded about the anchor lose nothing to cancellation.
    """
    fractions, exponents = np.frexp(key_values(np.arange(_MAGNITUDE_KEYS)))
    anchors: NDArray[np.float64] = np.ldexp(np.rint(fractions * 16) / 16, exponents)
    anchors[anchors < 2.0**-64] = 0  # These round to zero at every scale.
    return anchors


def _summarize(x: Floats) -> _Histogram:
    if x.size == 0:
        raise InvalidInputError("x is empty; pass at least one value.")
    counts, offset_sums = np.zeros(_MAGNITUDE_KEYS, np.int64), np.zeros(_MAGNITUDE_KEYS)
    offset_square_sum = largest = 0.0
    for values in chunks(x):
        magnitudes = np.abs(values, dtype=np.promote_types(x.dtype, np.float32))
        peak = float(magnitudes.max())
        if not math.isfinite(peak):
            raise InvalidInputError("x holds NaN or infinity; remove or replace those values.")
        largest = max(largest, peak)
        keys = rounding_keys(magnitudes).astype(np.intp)
        offsets = magnitudes - _anchors().take(keys)
        counts += np.bincount(keys, minlength=_MAGNITUDE_KEYS)
        with np.errstate(over="ignore", under="ignore"):
            offset_sums += np.bincount(keys, offsets, minlength=_MAGNITUDE_KEYS)
            offset_square_sum += float(np.square(offsets).sum())
    used = np.flatnonzero(counts)
    return _Histogram(used, counts[used], offset_sums[used], offset_square_sum, largest)


def _choose(histogram: _Histogram, fmt: Fp8Format, method: str) -> ScaleChoice | None:
    """The choice in one format, or None if every scale overflows."""
    factors = np.ldexp(1.0, _SEARCHED_LOG2_SCALES)[:, None]
    rounded = from_fp8(to_fp8(key_values(histogram.keys) * factors, fmt.name), np.float64) / factors
    holds = np.isfinite(rounded[:, -1])
    if not holds.any():
        return None
    scales, gaps = _SEARCHED_LOG2_SCALES[holds], _anchors()[histogram.keys] - rounded[holds]
    # The sum of (offset + gap)^2, less the part that no scale changes.
    excess = (gaps * (2 * histogram.offset_sums + histogram.counts * gaps)).sum(axis=1)
    if method == "amax" and histogram.largest > 0:
        index = max(int(np.sum(np.ldexp(histogram.largest, scales) <= fmt.largest)) - 1, 0)
    else:
        ties = np.flatnonzero(excess == excess.min())
        index = ties[(len(ties) - 1) // 2]
    mse = (histogram.offset_square_sum + excess[index]) / histogram.counts.sum()
    return ScaleChoice(fmt.name, int(scales[index]), float(mse))
