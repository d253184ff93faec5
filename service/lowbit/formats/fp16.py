"""fp16 weights."""

from typing import Any

import numpy as np

from lowbit.formats.base import GraphWriter, Grid, Matrix, Value
from lowbit.formats.casts.arguments import check_no_overflow
from lowbit.formats.scaled_float import ScaledFloat

_SMALLEST_UNSCALED_PEAK = 2.0**-10


class Fp16(ScaledFloat):
    name = precision = "fp16"
    bits = 16
    depth_step = 2
    max_rounding_error = 0.01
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

    def from_floats(self, x: np.ndarray, log2_scale: int | None, variable: str) -> Matrix:
        with np.errstate(over="ignore"):
            rounded = x.astype(np.float16)
        check_no_overflow(x, rounded, variable, self.name)
        return self.from_value(Value({"x": rounded}), x.shape[1], variable)
