"""8-bit integer weights. Each 64 consecutive depths share a scale: weight = code * scale.

The grid holds the scales as float16 of (columns, groups). A panel's header has 16 scales for each group from
byte 32, and is padded to whole lines. Then come the codes plus 128, four from each column in turn.
"""

from typing import Any

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format, Forms, GraphWriter, Grid, Matrix, Rounder, Value
from lowbit.formats.casts import int8 as casts
from lowbit.formats.casts.int8 import GROUP_SIZE, group_count, nearest_codes
from lowbit.formats.panels import (
    FLOAT_ONLY_BYTE,
    FORMAT_DATA_BYTE,
    LINE_BYTES,
    PANEL_COLUMNS,
    deinterleave,
    from_panels,
    interleave,
    panel_count,
    to_panels,
)

_LANE_BYTES = 4


class Int8(Format):
    name = precision = casts.NAME
    bits = 8
    depth_step = 8
    max_rounding_error = 0.05
    integer_activations = "bounded int8"

    def grid(self, values: np.ndarray) -> Grid:
        return Grid(casts.group_scales(values))

    def encode(self, values: np.ndarray, grid: Grid) -> Matrix:
        depth = values.shape[1]
        return Matrix(self, depth, casts.encode(values, grid.scale)[:, : self.padded_depth(depth)], grid)

    def decode(self, matrix: Matrix) -> np.ndarray:
        return casts.decode(matrix.codes, matrix.grid.scale)[:, : matrix.depth]

    def rounder(self, grid: Grid) -> Rounder:
        scales = grid.scale.T.astype(np.float32, order="C")
        return lambda k, values: nearest_codes(values, scales[k // GROUP_SIZE]) * scales[k // GROUP_SIZE]

    def panel_bytes(self, depth: int) -> int:
        return _header_bytes(depth) + PANEL_COLUMNS * self.padded_depth(depth)

    def pack(self, matrix: Matrix) -> np.ndarray:
        """Codes that a user wrote may pass the limit on norms. Their panel is then multiplied as floats."""
        scales = interleave(to_panels(matrix.grid.scale), 2)
        header = np.zeros((len(scales), _header_bytes(matrix.depth)), np.uint8)
        header[:, FORMAT_DATA_BYTE:][:, : scales.shape[1]] = scales
        over = casts.passes_norm_limit(matrix.codes)
        header[:, FLOAT_ONLY_BYTE] = to_panels(over).any(axis=(1, 2))
        unsigned = to_panels(matrix.codes).view(np.uint8) ^ 0x80
        return np.concatenate([header, interleave(unsigned, _LANE_BYTES)], axis=1).reshape(-1)

    def unpack(self, data: np.ndarray, columns: int, depth: int) -> Matrix:
        header, body = np.split(data.reshape(panel_count(columns), -1), [_header_bytes(depth)], axis=1)
        halves = header[:, FORMAT_DATA_BYTE:].view(np.float16).reshape(len(header), -1, PANEL_COLUMNS)
        scale = from_panels(halves[:, : group_count(depth)].transpose(0, 2, 1), columns)
        codes = deinterleave(body, _LANE_BYTES, columns) ^ 0x80
        return Matrix(self, depth, codes.view(np.int8), Grid(scale))

    def value_forms(self, columns: int, depth: int) -> Forms:
        return {
            "codes": (np.dtype(np.int8), (columns, depth)),
            "scale": (np.dtype(np.float16), (columns, group_count(depth))),
        }

    def to_value(self, matrix: Matrix) -> Value:
        return Value(
            {"codes": np.ascontiguousarray(matrix.codes[:, : matrix.depth]), "scale": matrix.grid.scale}
        )

    def from_value(self, value: Value, depth: int, variable: str) -> Matrix:
        if not np.isfinite(value.tensors["scale"]).all():
            raise InvalidInputError(f"The scale of variable {variable!r} must be finite.")
        return Matrix(self, depth, self.pad(value.tensors["codes"]), Grid(value.tensors["scale"]))

    def export(self, matrix: Matrix, graph: GraphWriter) -> Any:
        size = min(GROUP_SIZE, matrix.depth)
        codes = casts.as_groups(matrix.codes)[..., :size].astype(np.int8)
        parts = {"codes": codes, "scale": matrix.grid.scale[..., None]}
        groups = graph.add(
            "Mul", *(graph.cast(graph.constant(x, role), np.float32) for role, x in parts.items())
        )
        values = graph.add("Reshape", groups, graph.constant(np.array([len(codes), -1], np.int64)))
        return graph.trim(values, matrix.depth) if matrix.depth % size else values


def _header_bytes(depth: int) -> int:
    used = FORMAT_DATA_BYTE + group_count(depth) * PANEL_COLUMNS * 2
    return used + -used % LINE_BYTES
