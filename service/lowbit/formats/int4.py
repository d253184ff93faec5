"""4-bit weights. A group of consecutive depths shares a scale and a bias: weight = code * scale + bias.

The grid holds both as float16 of (columns, groups, 1). For each group, a panel has the codes, four bytes from
each column in turn, then a line of 16 scales and 16 biases. Four bytes hold eight codes: the first four in
their low nibbles, and the rest in their high ones.
"""

from typing import Any

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format, Forms, GraphWriter, Grid, Matrix, Rounder, Value
from lowbit.formats.casts.groups import LARGEST_CODE, group_codes, group_ranges, pack_codes, unpack_codes
from lowbit.formats.panels import LINE_BYTES, PANEL_COLUMNS, from_panels, panel_count, to_panels

GROUP_SIZES = (16, 32, 64, 128, 256)
DEFAULT_GROUP_SIZE = 64
_CLIPS = ((0.0, 0.0), (0.5, 0.0), (0.0, 0.5), (0.5, 0.5), (1.0, 0.3), (0.3, 1.0))
"""Where the search for a grid starts: how many steps are cut from the bottom and top of a group's range."""
_CHUNK_VALUES = 1 << 16  # Small enough that the temporaries stay in cache.


class Int4(Format):
    name = precision = "int4"
    bits = 4
    max_rounding_error = 0.5
    integer_activations = "int8"
    suits_tied_tables = False

    def __init__(self, group_size: int = DEFAULT_GROUP_SIZE) -> None:
        if group_size not in GROUP_SIZES:
            raise InvalidInputError(f"int4 has no groups of {group_size}")
        self.group_size = self.depth_step = group_size

    def with_group_size(self, group_size: int) -> Format:
        return Int4(group_size)

    def _groups(self, array: np.ndarray) -> np.ndarray:
        # Repeating the last value leaves its group's range as it is. Activations there are zero.
        return self.pad(array, "edge").reshape(len(array), -1, self.group_size)

    def grid(self, values: np.ndarray) -> Grid:
        return Grid(*group_ranges(self._groups(values)))

    def refine_grid(self, values: np.ndarray, grid: Grid, costs: np.ndarray) -> Grid:
        weights = self.pad(costs[None]).reshape(-1, self.group_size, 1)
        weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        refined = Grid(grid.scale.copy(), grid.bias.copy())
        step = max(64, _CHUNK_VALUES // values.shape[1])
        for start in range(0, len(values), step):
            part = slice(start, start + step)
            groups = np.ascontiguousarray(self.pad(values[part]).T).reshape(len(weights), self.group_size, -1)
            _search(groups, weights.swapaxes(1, 2), *(each[part].transpose(1, 2, 0) for each in refined))
        return refined

    def encode(self, values: np.ndarray, grid: Grid) -> Matrix:
        codes = group_codes(self._groups(values), *grid)
        return Matrix(self, values.shape[1], codes.reshape(len(values), -1), grid)

    def decode(self, matrix: Matrix) -> np.ndarray:
        scale, bias = (each.astype(np.float32) for each in matrix.grid)
        decoded = matrix.codes.reshape(len(scale), -1, self.group_size) * scale + bias
        return np.asarray(decoded.reshape(matrix.codes.shape)[:, : matrix.depth])

    def rounder(self, grid: Grid) -> Rounder:
        scales, biases = (each[..., 0].T.astype(np.float32, order="C") for each in grid)
        inverses = 1 / np.where(scales == 0, np.inf, scales)

        def nearest(depth: int, values: np.ndarray) -> np.ndarray:
            group = depth // self.group_size
            codes = np.rint((values - biases[group]) * inverses[group])
            return np.asarray(np.minimum(np.maximum(codes, 0), LARGEST_CODE) * scales[group] + biases[group])

        return nearest

    def panel_bytes(self, depth: int) -> int:
        return self.padded_depth(depth) // self.group_size * (self.group_size // 8 + 1) * LINE_BYTES

    def pack(self, matrix: Matrix) -> np.ndarray:
        codes = to_panels(matrix.codes)
        eights = codes.reshape(len(codes), PANEL_COLUMNS, -1, self.group_size // 8, 2, 4)
        pairs = (eights[..., 0, :] | eights[..., 1, :] << 4).transpose(0, 2, 3, 1, 4)
        grid = np.stack([to_panels(each[..., 0]) for each in matrix.grid], axis=1).transpose(0, 3, 1, 2)
        parts = (np.ascontiguousarray(part).reshape(*part.shape[:2], -1) for part in (pairs, grid))
        return np.concatenate([part.view(np.uint8) for part in parts], axis=2).reshape(-1)

    def unpack(self, data: np.ndarray, columns: int, depth: int) -> Matrix:
        lines = data.reshape(panel_count(columns), -1, self.group_size // 8 + 1, LINE_BYTES)
        pairs = lines[:, :, :-1].reshape(*lines.shape[:2], -1, PANEL_COLUMNS, 4).transpose(0, 3, 1, 2, 4)
        codes = from_panels(np.stack([pairs & 15, pairs >> 4], axis=-2), columns)
        halves = np.split(lines[:, :, -1].view(np.float16).transpose(0, 2, 1), 2, axis=1)
        return Matrix(self, depth, codes, Grid(*(from_panels(each, columns)[..., None] for each in halves)))

    def value_forms(self, columns: int, depth: int) -> Forms:
        groups = (columns, self.padded_depth(depth) // self.group_size)
        half = (np.dtype(np.float16), (*groups, 1))
        return {"packed": (np.dtype(np.uint16), (*groups, self.group_size // 4)), "scale": half, "bias": half}

    def to_value(self, matrix: Matrix) -> Value:
        packed = pack_codes(matrix.codes).reshape(len(matrix.codes), -1, self.group_size // 4)
        return Value({"packed": packed, **matrix.grid._asdict()})

    def from_value(self, value: Value, depth: int, variable: str) -> Matrix:
        packed, grid = value.tensors["packed"], Grid(value.tensors["scale"], value.tensors["bias"])
        if not all(np.isfinite(each).all() for each in grid):
            raise InvalidInputError(f"The scale and bias of variable {variable!r} must be finite.")
        return Matrix(self, depth, unpack_codes(packed).reshape(len(packed), -1), grid)

    def export(self, matrix: Matrix, graph: GraphWriter) -> Any:
        """The low nibbles of a group's bytes hold the first half of its codes, and the high ones the rest."""
        halves = matrix.codes.reshape(len(matrix.codes), -1, 2, self.group_size // 2)
        parts = {"codes": halves[:, :, 0] | halves[:, :, 1] << 4, **matrix.grid._asdict()}
        pairs, scale, bias = (graph.cast(graph.constant(x, role), np.float32) for role, x in parts.items())
        sixteen = graph.constant(np.array(16, np.float32))
        high = graph.add("Floor", graph.add("Div", pairs, sixteen))
        low = graph.add("Sub", pairs, graph.add("Mul", high, sixteen))
        groups = graph.add("Add", graph.add("Mul", graph.add("Concat", low, high, axis=2), scale), bias)
        values = graph.add("Reshape", groups, graph.constant(np.array(matrix.codes.shape, np.int64)))
        return values if matrix.codes.shape[1] == matrix.depth else graph.trim(values, matrix.depth)


def _search(groups: np.ndarray, weights: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> None:
    """Improves ``scale`` and ``bias`` in place. Shapes are (groups, 1 or group size, columns)."""
    step, low = scale.astype(np.float32), bias.astype(np.float32)
    mean = weights @ groups
    centred = groups - mean
    with np.errstate(all="ignore"):  # A constant group gives NaN, which never counts as better.
        places = (groups - low) / step
        least = weights @ np.square(places - np.rint(places).clip(0, LARGEST_CODE)) * step**2
        for bottom, top in _CLIPS:
            codes = (places - bottom) * np.float32(LARGEST_CODE / (LARGEST_CODE - bottom - top))
            np.rint(codes, out=codes).clip(0, LARGEST_CODE, out=codes)
            # The line through these codes that fits the values best, as float16 holds it.
            mean_code = weights @ codes
            spread = codes - mean_code
            new_scale = (weights @ (spread * centred) / (weights @ np.square(spread))).astype(np.float16)
            new_bias = (mean - mean_code * new_scale).astype(np.float16)
            codes *= new_scale.astype(np.float32)
            codes += new_bias.astype(np.float32)
            codes -= groups
            error = weights @ np.square(codes, out=codes)
            better = (error < least) & (new_scale > 0)
            for best, new in ((least, error), (scale, new_scale), (bias, new_bias)):
                np.copyto(best, new, where=better)
