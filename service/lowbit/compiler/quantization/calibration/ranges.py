"""Chooses each 4-bit group's scale and bias for the least error, weighted by how much each input matters."""

from dataclasses import replace

import numpy as np

from lowbit.kernels.matrix import Matrix

_LARGEST_CODE = 15
_CLIPS = ((0.0, 0.0), (0.5, 0.0), (0.0, 0.5), (0.5, 0.5), (1.0, 0.3), (0.3, 1.0))
"""Where the search starts: how many steps are cut from the bottom and the top of the group's range."""
_CHUNK_VALUES = 1 << 16  # Small enough that the temporaries stay in cache.


def fit_ranges(values: np.ndarray, grid: Matrix, costs: np.ndarray) -> Matrix:
    """Better scales and biases than ``grid``, which spans each group's range. The codes are stale."""
    size, extra = grid.encoding.group_size, grid.codes.shape[1] - grid.depth
    weights = np.pad(costs, (0, extra)).reshape(-1, size, 1)
    weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    scale, bias = grid.scale.copy(), grid.bias.copy()
    step = max(64, _CHUNK_VALUES // values.shape[1])
    for start in range(0, len(values), step):
        part = slice(start, start + step)
        groups = np.ascontiguousarray(np.pad(values[part], ((0, 0), (0, extra))).T).reshape(
            len(weights), size, -1
        )
        ranges = (each[part].transpose(1, 2, 0) for each in (scale, bias))
        _search(groups, weights.swapaxes(1, 2), *ranges)
    return replace(grid, scale=scale, bias=bias)


def _search(groups: np.ndarray, weights: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> None:
    """Improves ``scale`` and ``bias`` in place. Shapes are (groups, 1 or group size, columns)."""
    step, low = scale.astype(np.float32), bias.astype(np.float32)
    mean = weights @ groups
    centred = groups - mean
    with np.errstate(all="ignore"):  # A constant group gives NaN, which never counts as better.
        places = (groups - low) / step
        least = weights @ np.square(places - np.rint(places).clip(0, _LARGEST_CODE)) * step**2
        for bottom, top in _CLIPS:
            codes = (places - bottom) * np.float32(_LARGEST_CODE / (_LARGEST_CODE - bottom - top))
            np.rint(codes, out=codes).clip(0, _LARGEST_CODE, out=codes)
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
