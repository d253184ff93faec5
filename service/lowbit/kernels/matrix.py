"""A weight matrix in a compressed format, before it is laid out for the kernels.

A matrix is (columns, depth): one row of the array for each output feature.
"""

from dataclasses import dataclass, replace

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.formats.fp8 import FP8_FORMATS, encode
from lowbit.formats.groups import group_codes, group_ranges

_LARGEST_HALF = 65504.0
_SMALL_HALF = 2.0**-10
_WIDEST_LOG2_SCALE = 31


@dataclass(frozen=True)
class Encoding:
    format: str
    """``fp16``, ``int4`` or the name of an fp8 format."""
    group_size: int = 0

    @property
    def depth_step(self) -> int:
        """Depths are padded to a multiple of this."""
        return {"int4": self.group_size, "fp16": 2}.get(self.format, 4)

    def padded(self, depth: int) -> int:
        return depth + -depth % self.depth_step


@dataclass(frozen=True)
class Matrix:
    encoding: Encoding
    depth: int
    codes: np.ndarray
    """(columns, padded depth): float16 for fp16, else one uint8 a code."""
    log2_scale: np.ndarray = None  # type: ignore[assignment]
    """fp16 and fp8: (columns, 1). A weight is its code's value times 2^-log2_scale."""
    scale: np.ndarray = None  # type: ignore[assignment]
    bias: np.ndarray = None  # type: ignore[assignment]
    """int4: both float16, (columns, groups, 1)."""

    def values(self) -> np.ndarray:
        """What the kernels compute with, as float32."""
        if self.encoding.format == "int4":
            groups = self.codes.reshape(len(self.codes), -1, self.encoding.group_size)
            decoded = groups * self.scale.astype(np.float32) + self.bias.astype(np.float32)
            return np.asarray(decoded.reshape(self.codes.shape)[:, : self.depth])
        codes = self.codes[:, : self.depth]
        fp8 = FP8_FORMATS.get(self.encoding.format)
        stored = fp8.values[codes] if fp8 else codes.astype(np.float32)
        return np.asarray(stored * np.ldexp(np.float32(1), -self.log2_scale))

    def holding(self, values: np.ndarray) -> "Matrix":
        """The nearest codes to other values, under the same scales. Values out of reach saturate."""
        values = _pad(values, self.encoding)
        if self.encoding.format == "int4":
            groups = values.reshape(len(values), -1, self.encoding.group_size)
            return replace(self, codes=group_codes(groups, self.scale, self.bias).reshape(values.shape))
        scaled = values * np.ldexp(np.float32(1), self.log2_scale)
        if self.encoding.format == "fp16":
            return replace(self, codes=scaled.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16))
        return replace(self, codes=encode(scaled, FP8_FORMATS[self.encoding.format]))


def quantize(values: np.ndarray, encoding: Encoding, log2_scale: int | None = None) -> Matrix:
    """Rounds a float32 matrix to nearest. Each column gets a scale of its own unless one is given."""
    empty = Matrix(encoding, values.shape[1], codes=np.empty(0))
    if encoding.format == "int4":
        scale, bias = group_ranges(_pad(values, encoding).reshape(len(values), -1, encoding.group_size))
        return replace(empty, scale=scale, bias=bias).holding(values)
    if log2_scale is None:
        scales = _column_scales(values, encoding)
    else:
        scales = np.full((len(values), 1), log2_scale, np.int8)
    return replace(empty, log2_scale=scales).holding(values)


def _column_scales(values: np.ndarray, encoding: Encoding) -> np.ndarray:
    """The largest that overflow nothing, which also give the integer path all its bits."""
    peaks = np.abs(values).max(axis=1, keepdims=True).astype(np.float64)
    if not np.isfinite(peaks).all():
        raise InvalidInputError("The values include NaN or infinity; remove or replace those.")
    largest = _LARGEST_HALF if encoding.format == "fp16" else FP8_FORMATS[encoding.format].largest
    scales = np.floor(np.log2(largest / np.where(peaks == 0, largest, peaks)))
    if scales.min() < -_WIDEST_LOG2_SCALE:
        raise InvalidInputError(f"No scale lets {encoding.format} hold {peaks.max():g}; use a wider format.")
    if encoding.format == "fp16":
        scales[(peaks >= _SMALL_HALF) & (peaks <= _LARGEST_HALF)] = 0
    return np.asarray(np.minimum(scales, _WIDEST_LOG2_SCALE), np.int8)


def _pad(values: np.ndarray, encoding: Encoding) -> np.ndarray:
    extra = encoding.padded(values.shape[1]) - values.shape[1]
    # Repeating the last value leaves its group's range as it is. Activations there are zero.
    return np.pad(values, ((0, 0), (0, extra)), "edge" if encoding.format == "int4" else "constant")
