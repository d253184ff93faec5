"""fp16 weights."""

from typing import Any

import numpy as np

from lowbit.formats.base import GraphWriter, Grid, Matrix, Value
from lowbit.formats.casts.arguments import check_no_overflow
from lowbit.formats.panels import FLOAT_ONLY_BYTE, FORMAT_DATA_BYTE, PANEL_COLUMNS
from lowbit.formats.scaled_float import ScaledFloat

_SMALLEST_UNSCALED_PEAK = 2.0**-10
_NOT_FINITE_EXPONENT = 31
_FAINT_BINADES = 7  # A weight this far below its column's peak is under 16 integer steps.


class Fp16(ScaledFloat):
    name = precision = "fp16"
    bits = 16
    depth_step = 2
    max_rounding_error = 0.01
    integer_activations = "bounded int16"
    integers_on_request = True
    uses_gptq = False
    code_type = np.dtype(np.float16)
    largest = 65504.0

    def grid(self, values: np.ndarray) -> Grid:
        """Only columns that float16 holds badly as they are get a scale."""
        grid, peaks = super().grid(values), np.abs(values).max(axis=1)
        grid.scale[(peaks >= _SMALLEST_UNSCALED_PEAK) & (peaks <= self.largest)] = 0
        return grid

    def to_codes(self, scaled: np.ndarray) -> np.ndarray:
        return np.asarray(scaled.clip(-self.largest, self.largest), np.float16)

    def from_codes(self, codes: np.ndarray) -> np.ndarray:
        return codes.astype(np.float32)

    def export_codes(self, codes: Any, graph: GraphWriter) -> Any:
        return graph.cast(codes, np.float32)

    def header(self, codes: np.ndarray, log2_scales: np.ndarray) -> np.ndarray:
        """Adds the exponent of each column's largest half, to which its 13-bit integers are scaled.

        A panel stays in floats if it is not finite, or if outliers leave most of a column only a few steps.
        """
        magnitudes = codes.view(np.uint16) & 0x7FFF
        exponents = np.maximum(magnitudes.max(axis=2) >> 10, 1)
        faint_below = (np.maximum(exponents, _FAINT_BINADES) - _FAINT_BINADES) << 10
        clear = np.count_nonzero(magnitudes >= np.maximum(faint_below, 1)[..., None], axis=2)
        has_outliers = 2 * clear < np.count_nonzero(magnitudes, axis=2)
        header = super().header(codes, log2_scales)
        header[:, FLOAT_ONLY_BYTE] = (has_outliers | (exponents == _NOT_FINITE_EXPONENT)).any(axis=1)
        header[:, FORMAT_DATA_BYTE : FORMAT_DATA_BYTE + PANEL_COLUMNS] = exponents
        return header

    def from_floats(self, x: np.ndarray, log2_scale: int | None, variable: str) -> Matrix:
        with np.errstate(over="ignore"):
            rounded = x.astype(np.float16)
        check_no_overflow(x, rounded, variable, self.name)
        return self.from_value(Value({"x": rounded}), x.shape[1], variable)
