"""8-bit integer weights. Each 64 consecutive depths share a scale: weight = code * scale.

The grid holds the scales as float16 of (columns, groups). A panel's header has 16 scales for each group from
byte 32, and is padded to whole lines. Then come the codes plus 128, four from each column in turn.

The kernels add half of a group's products in 16 bits: those at depths 0 and 1 of every four, or at 2 and 3.
Scales are chosen so that such a half has a small enough norm that its sum always fits (native/simd/round.h).
"""

from typing import Any

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format, Forms, GraphWriter, Grid, Matrix, Rounder, Value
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

GROUP_SIZE = 64
_LARGEST_CODE = 127
_LARGEST_NORM = 208
_UNROUNDED_NORM = 205  # Rounding 32 values adds at most sqrt(32) / 2.
_LANE_BYTES = 4


class Int8(Format):
    name = precision = "int8"
    bits = 8
    depth_step = 8
    max_rounding_error = 0.05
    integer_activations = "bounded int8"

    def grid(self, values: np.ndarray) -> Grid:
        with np.errstate(over="ignore"):
            groups = _groups(values)
            peaks, norms = np.abs(groups).max(axis=2), np.sqrt(_squared_norms(groups))
            least = np.maximum(peaks / _LARGEST_CODE, norms / _UNROUNDED_NORM)
            scale = least.astype(np.float16)
            scale = np.where(scale < least, np.nextafter(scale, np.float16(np.inf)), scale)
        if not np.isfinite(values).all():
            raise InvalidInputError("The values include NaN or infinity; remove or replace those.")
        if not np.isfinite(scale).all():
            largest = np.abs(values).max()
            raise InvalidInputError(f"The values reach {largest:g}, too large for int8; scale them down.")
        return Grid(scale)

    def encode(self, values: np.ndarray, grid: Grid) -> Matrix:
        codes = _nearest(_groups(values), grid.scale.astype(np.float32)[..., None])
        squared_norms = _squared_norms(codes)
        over = squared_norms > _LARGEST_NORM**2  # Only values other than the grid's own can be.
        codes[over] = np.trunc(codes[over] * (_LARGEST_NORM / np.sqrt(squared_norms[over]))[:, None])
        padded = codes.astype(np.int8).reshape(len(values), -1)[:, : self.padded_depth(values.shape[1])]
        return Matrix(self, values.shape[1], padded, grid)

    def decode(self, matrix: Matrix) -> np.ndarray:
        values = _groups(matrix.codes) * matrix.grid.scale.astype(np.float32)[..., None]
        return np.asarray(values.reshape(len(values), -1)[:, : matrix.depth])

    def rounder(self, grid: Grid) -> Rounder:
        scales = grid.scale.T.astype(np.float32, order="C")
        return lambda k, values: _nearest(values, scales[k // GROUP_SIZE]) * scales[k // GROUP_SIZE]

    def panel_bytes(self, depth: int) -> int:
        return _header_bytes(depth) + PANEL_COLUMNS * self.padded_depth(depth)

    def pack(self, matrix: Matrix) -> np.ndarray:
        """Codes that a user wrote may pass the limit on norms. Their panel is then multiplied as floats."""
        scales = interleave(to_panels(matrix.grid.scale), 2)
        header = np.zeros((len(scales), _header_bytes(matrix.depth)), np.uint8)
        header[:, FORMAT_DATA_BYTE:][:, : scales.shape[1]] = scales
        over = _squared_norms(_groups(matrix.codes)) > _LARGEST_NORM**2
        header[:, FLOAT_ONLY_BYTE] = to_panels(over).any(axis=(1, 2))
        unsigned = to_panels(matrix.codes).view(np.uint8) ^ 0x80
        return np.concatenate([header, interleave(unsigned, _LANE_BYTES)], axis=1).reshape(-1)

    def unpack(self, data: np.ndarray, columns: int, depth: int) -> Matrix:
        header, body = np.split(data.reshape(panel_count(columns), -1), [_header_bytes(depth)], axis=1)
        halves = header[:, FORMAT_DATA_BYTE:].view(np.float16).reshape(len(header), -1, PANEL_COLUMNS)
        scale = from_panels(halves[:, : _group_count(depth)].transpose(0, 2, 1), columns)
        codes = deinterleave(body, _LANE_BYTES, columns) ^ 0x80
        return Matrix(self, depth, codes.view(np.int8), Grid(scale))

    def value_forms(self, columns: int, depth: int) -> Forms:
        return {
            "codes": (np.dtype(np.int8), (columns, depth)),
            "scale": (np.dtype(np.float16), (columns, _group_count(depth))),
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
        codes = _groups(matrix.codes)[..., :size].astype(np.int8)
        parts = {"codes": codes, "scale": matrix.grid.scale[..., None]}
        groups = graph.add(
            "Mul", *(graph.cast(graph.constant(x, role), np.float32) for role, x in parts.items())
        )
        values = graph.add("Reshape", groups, graph.constant(np.array([len(codes), -1], np.int64)))
        return graph.trim(values, matrix.depth) if matrix.depth % size else values


def _group_count(depth: int) -> int:
    return -(-depth // GROUP_SIZE)


def _header_bytes(depth: int) -> int:
    used = FORMAT_DATA_BYTE + _group_count(depth) * PANEL_COLUMNS * 2
    return used + -used % LINE_BYTES


def _groups(array: np.ndarray) -> np.ndarray:
    """As float32 of (columns, groups, 64), padded with zeros."""
    groups = np.zeros((len(array), _group_count(array.shape[1]), GROUP_SIZE), np.float32)
    groups.reshape(len(array), -1)[:, : array.shape[1]] = array
    return groups


def _squared_norms(groups: np.ndarray) -> np.ndarray:
    """That of each group's larger half."""
    sums = np.square(groups)
    for width in (32, 16, 8, 4):  # In a fixed order, so that every CPU chooses the same scales.
        sums = sums[..., :width] + sums[..., width:]
    return np.asarray(np.maximum(sums[..., 0] + sums[..., 1], sums[..., 2] + sums[..., 3]))


def _nearest(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    codes = np.rint(values / np.where(scale == 0, np.float32(np.inf), scale))
    return np.asarray(np.minimum(np.maximum(codes, -_LARGEST_CODE), _LARGEST_CODE))
