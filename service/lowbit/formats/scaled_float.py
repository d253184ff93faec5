"""What fp16 and fp8 share: a weight is a small float times 2^-log2_scale, with a scale for each column.

The grid's ``scale`` holds those exponents, as int8 of (columns, 1). A panel is a header line that starts
with its 16 exponents, then the codes, two bytes from each column in turn.
"""

from abc import abstractmethod
from typing import Any

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format, Forms, GraphWriter, Grid, Matrix, Rounder, Value
from lowbit.formats.casts.fp8 import LOG2_SCALES, checked_log2_scale
from lowbit.formats.panels import LINE_BYTES, PANEL_COLUMNS, deinterleave, from_panels, interleave, to_panels


class ScaledFloat(Format):
    code_type: np.dtype
    largest: float
    lane_bytes = 2

    @abstractmethod
    def to_codes(self, scaled: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def from_codes(self, codes: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def export_codes(self, codes: Any, graph: GraphWriter) -> Any:
        """``from_codes`` as ONNX nodes."""

    def grid(self, values: np.ndarray) -> Grid:
        """The largest scales that overflow nothing, which also give the integer kernels all their bits."""
        peaks = np.abs(values).max(axis=1, keepdims=True).astype(np.float64)
        if not np.isfinite(peaks).all():
            raise InvalidInputError("The values include NaN or infinity; remove or replace those.")
        scales = np.floor(np.log2(self.largest / np.where(peaks == 0, self.largest, peaks)))
        if scales.min() < -LOG2_SCALES[-1]:
            raise InvalidInputError(f"No scale lets {self.name} hold {peaks.max():g}; use a wider format.")
        return Grid(np.asarray(np.minimum(scales, LOG2_SCALES[-1]), np.int8))

    def encode(self, values: np.ndarray, grid: Grid) -> Matrix:
        return Matrix(self, values.shape[1], self.to_codes(self.pad(values) * _powers(grid.scale)), grid)

    def decode(self, matrix: Matrix) -> np.ndarray:
        return np.asarray(self.from_codes(matrix.codes[:, : matrix.depth]) * _powers(-matrix.grid.scale))

    def rounder(self, grid: Grid) -> Rounder:
        factors = _powers(grid.scale[:, 0])
        return lambda depth, values: self.from_codes(self.to_codes(values * factors)) / factors

    def panel_bytes(self, depth: int) -> int:
        return LINE_BYTES + PANEL_COLUMNS * self.padded_depth(depth) * self.code_type.itemsize

    def pack(self, matrix: Matrix) -> np.ndarray:
        codes = to_panels(matrix.codes)
        header = self.header(codes, to_panels(matrix.grid.scale)[..., 0])
        return np.concatenate([header, interleave(codes, self.lane_bytes)], axis=1).reshape(-1)

    def header(self, codes: np.ndarray, log2_scales: np.ndarray) -> np.ndarray:
        return np.pad(log2_scales.view(np.uint8), ((0, 0), (0, LINE_BYTES - PANEL_COLUMNS)))

    def unpack(self, data: np.ndarray, columns: int, depth: int) -> Matrix:
        panels = data.reshape(-1, self.panel_bytes(depth))
        codes = deinterleave(panels[:, LINE_BYTES:], self.lane_bytes, columns).view(self.code_type)
        return Matrix(self, depth, codes, Grid(from_panels(panels[:, :PANEL_COLUMNS], columns).view(np.int8)))

    def value_forms(self, columns: int, depth: int) -> Forms:
        return {"x": (self.code_type, (columns, depth))}

    def to_value(self, matrix: Matrix) -> Value:
        """All the columns of a variable have one scale."""
        log2_scale = int(matrix.grid.scale[0, 0]) if self.has_log2_scale else None
        return Value({"x": matrix.codes[:, : matrix.depth]}, log2_scale)

    def from_value(self, value: Value, depth: int, variable: str) -> Matrix:
        codes = self.pad(value.tensors["x"])
        scales = np.full((len(codes), 1), checked_log2_scale(value.log2_scale or 0), np.int8)
        return Matrix(self, depth, codes, Grid(scales))

    def export(self, matrix: Matrix, graph: GraphWriter) -> Any:
        values = self.export_codes(graph.constant(matrix.codes[:, : matrix.depth], "codes"), graph)
        if not matrix.grid.scale.any():
            return values
        return graph.add("Mul", values, graph.constant(_powers(-matrix.grid.scale), "scale"))


def _powers(exponents: np.ndarray) -> np.ndarray:
    return np.asarray(np.ldexp(np.float32(1), exponents))
