"""fp8 weights, in any of the four fp8 number formats."""

from typing import Any

import numpy as np

from lowbit.formats.base import GraphWriter, Matrix, Value
from lowbit.formats.casts.arguments import check_no_overflow
from lowbit.formats.casts.fp8 import DEFAULT_FP8_FORMATS, LOG2_SCALES, Fp8Format, encode, to_fp8
from lowbit.formats.casts.scale import select_scale
from lowbit.formats.panels import FLOAT_ONLY_BYTE
from lowbit.formats.scaled_float import ScaledFloat

_FIRST_EXACT_E4M3_CODE = 7 << 3  # The integer kernels round smaller magnitudes, by at most half a step.
_FIRST_LARGE_E4M3_CODE = 10 << 3  # 64 steps
_LIVE_LOG2_SCALE = 18


class Fp8(ScaledFloat):
    precision = "fp8"
    bits = 8
    depth_step = 4
    max_rounding_error = 0.2
    has_log2_scale = True
    code_type = np.dtype(np.uint8)

    def __init__(self, numbers: Fp8Format) -> None:
        self.numbers, self.name, self.largest = numbers, numbers.name, numbers.largest
        self.by_default = numbers.name in DEFAULT_FP8_FORMATS
        # Five exponent bits span more than 16-bit integers can hold.
        self.integer_activations = "int16" if numbers.name.startswith("e4") else None

    def to_codes(self, scaled: np.ndarray) -> np.ndarray:
        return encode(scaled, self.numbers)

    def from_codes(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray(self.numbers.values[codes])

    def export_codes(self, codes: Any, graph: GraphWriter) -> Any:
        table = graph.constant(self.numbers.values, self.name)
        return graph.add("Gather", table, graph.cast(codes, np.int32))

    def header(self, codes: np.ndarray, log2_scales: np.ndarray) -> np.ndarray:
        """The byte after the scales is 1 if the panel must be multiplied as floats.

        That is so if it holds a NaN, or a column in which 13-bit integers would round more than they keep.
        """
        nan_codes = np.flatnonzero(~np.isfinite(self.numbers.values)).astype(np.uint8)
        has_nan = np.logical_or.reduce([(codes == code).any(axis=(1, 2)) for code in nan_codes])
        magnitudes = codes & 0x7F
        rounded = np.count_nonzero((magnitudes > 0) & (magnitudes < _FIRST_EXACT_E4M3_CODE), axis=2)
        large = np.count_nonzero(magnitudes >= _FIRST_LARGE_E4M3_CODE, axis=2)
        # Networks have dead channels, too faint for any scale to reach. Beside live ones they do not count.
        live = (large > 0) & (log2_scales <= _LIVE_LOG2_SCALE)
        dead = (log2_scales == LOG2_SCALES[-1]) & live.any(axis=1, keepdims=True)
        header = super().header(codes, log2_scales)
        header[:, FLOAT_ONLY_BYTE] = has_nan | ((rounded > large) & ~dead).any(axis=1)
        return header

    def from_floats(self, x: np.ndarray, log2_scale: int | None, variable: str) -> Matrix:
        log2_scale = select_scale(x, self.name).log2_scale if log2_scale is None else log2_scale
        rounded = to_fp8(x, self.name, log2_scale)
        check_no_overflow(x, rounded, variable, self.name, "lower log2_scale or omit it")
        return self.from_value(Value({"x": rounded.view(np.uint8)}, log2_scale), x.shape[1], variable)
