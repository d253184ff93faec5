"""8-bit integer codes. Each 64 values of a row share a float16 scale, and decode as `code * scale`.

The kernels add half of a group's products in 16 bits: those at places 0 and 1 of every four, or at 2 and 3.
Scales are chosen so that such a half has a small enough norm that its sum always fits (native/simd/round.h).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowbit.errors import InvalidInputError
from lowbit.formats.casts.arguments import as_codes, as_floats

NAME = "int8"
GROUP_SIZE = 64
_NARROWEST_GROUP = 8
_LARGEST_CODE = 127
_LARGEST_NORM = 208
_UNROUNDED_NORM = 205  # Rounding 32 values adds at most sqrt(32) / 2.
_CHUNK_VALUES = 1 << 16  # Small enough that the temporaries stay in cache.


def to_int8(x: ArrayLike) -> tuple[NDArray[np.int8], NDArray[np.float16]]:
    """Round a matrix to 8 bits in groups of 64 along its rows, giving `codes` and `scale`.

    `codes` has the shape of `x`, and `scale` has (rows, groups). A row's last group may be short.
    """
    matrix = _as_matrix(as_floats(x, "x"), "x")
    rows, depth = matrix.shape
    codes, scale = np.empty((rows, depth), np.int8), np.empty((rows, group_count(depth)), np.float16)
    for part in _row_chunks(matrix):
        scale[part] = group_scales(matrix[part])
        codes[part] = encode(matrix[part], scale[part])[:, :depth]
    return codes, scale


def from_int8(codes: ArrayLike, scale: ArrayLike) -> NDArray[np.float32]:
    """Decode what `to_int8` gave to a float32 matrix, which holds each `code * scale` exactly."""
    matrix = _as_matrix(as_codes(codes, np.int8, "codes"), "codes")
    with np.errstate(over="ignore"):
        scales = as_floats(scale, "scale").astype(np.float16, copy=False)
    if scales.shape != (shape := (len(matrix), group_count(matrix.shape[1]))):
        raise InvalidInputError(f"scale has shape {scales.shape}; pass {shape}, to match codes.")
    if not np.isfinite(scales).all():
        raise InvalidInputError("scale holds NaN or infinity as float16; pass finite values.")
    values = np.empty(matrix.shape, np.float32)
    for part in _row_chunks(matrix):
        values[part] = decode(matrix[part], scales[part])
    return values


def group_scales(values: NDArray[Any]) -> NDArray[np.float16]:
    """The smallest scale at which each group keeps within the limits on codes and on norms."""
    with np.errstate(over="ignore", under="ignore"):
        groups = as_groups(values)
        peaks, norms = np.abs(groups).max(axis=2), np.sqrt(_squared_norms(groups))
        least = np.maximum(peaks / _LARGEST_CODE, norms / _UNROUNDED_NORM)
        scale = least.astype(np.float16)
        scale = np.where(scale < least, np.nextafter(scale, np.float16(np.inf)), scale)
    if not np.isfinite(values).all():
        raise InvalidInputError("The values include NaN or infinity; remove or replace those.")
    if not np.isfinite(scale).all():
        largest = np.abs(values).max()
        raise InvalidInputError(f"The values reach {largest:g}, too large for int8; scale them down.")
    return np.asarray(scale)


def encode(values: NDArray[Any], scale: NDArray[np.float16]) -> NDArray[np.int8]:
    """The codes, padded with zeros to whole groups. A group that passes the limit on norms is shrunk."""
    codes = nearest_codes(as_groups(values), scale.astype(np.float32)[..., None])
    squared_norms = _squared_norms(codes)
    over = squared_norms > _LARGEST_NORM**2  # Only values other than those that chose the scale can be.
    codes[over] = np.trunc(codes[over] * (_LARGEST_NORM / np.sqrt(squared_norms[over]))[:, None])
    return codes.astype(np.int8).reshape(len(values), -1)


def decode(codes: NDArray[Any], scale: NDArray[np.float16]) -> NDArray[np.float32]:
    values = as_groups(codes) * scale.astype(np.float32)[..., None]
    return values.reshape(len(values), -1)[:, : codes.shape[1]]


def nearest_codes(values: NDArray[Any], scale: NDArray[Any]) -> NDArray[Any]:
    codes = np.rint(values / np.where(scale == 0, np.float32(np.inf), scale))
    return np.asarray(np.minimum(np.maximum(codes, -_LARGEST_CODE), _LARGEST_CODE))


def passes_norm_limit(codes: NDArray[Any]) -> NDArray[np.bool_]:
    """For each group, whether a 16-bit sum of its products could overflow."""
    return _squared_norms(as_groups(codes)) > _LARGEST_NORM**2


def group_count(depth: int) -> int:
    return -(-depth // GROUP_SIZE)


def as_groups(matrix: NDArray[Any]) -> NDArray[np.float32]:
    """As (rows, groups, 64), padded with zeros. A short row is padded only to a power of two."""
    rows, depth = matrix.shape
    width = min(GROUP_SIZE, max(_NARROWEST_GROUP, 1 << (depth - 1).bit_length()))
    groups = np.zeros((rows, group_count(depth), width), np.float32)
    groups.reshape(rows, -1)[:, :depth] = matrix
    return groups


def _squared_norms(groups: NDArray[Any]) -> NDArray[Any]:
    """That of each group's larger half."""
    sums = np.square(groups)
    while (width := sums.shape[-1] // 2) >= 4:  # In a fixed order, so that every CPU chooses the same scales.
        sums = sums[..., :width] + sums[..., width:]
    return np.asarray(np.maximum(sums[..., 0] + sums[..., 1], sums[..., 2] + sums[..., 3]))


def _as_matrix(array: NDArray[Any], name: str) -> NDArray[Any]:
    if array.ndim != 2 or not array.shape[1]:
        raise InvalidInputError(
            f"{name} has shape {array.shape}; reshape it to a matrix with at least one column."
        )
    return array


def _row_chunks(matrix: NDArray[Any]) -> Iterator[slice]:
    step = max(1, _CHUNK_VALUES // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))
