"""Lays a compressed matrix out as the kernels read it, and back. native/weights.h describes the bytes.

Panels are independent, so the bytes of a large matrix are those of its blocks of columns, joined.
"""

import numpy as np

from lowbit.formats.fp8 import FP8_FORMATS, LOG2_SCALES
from lowbit.kernels.matrix import Encoding, Matrix

PANEL_COLUMNS = 16
_LINE_BYTES = 64
_FLOAT_ONLY_OFFSET = 16
_FIRST_EXACT_E4M3_CODE = 7 << 3  # The integer path rounds smaller magnitudes, by at most half a step.
_FIRST_LARGE_E4M3_CODE = 10 << 3  # 64 steps
_LIVE_LOG2_SCALE = 18


def packed_bytes(encoding: Encoding, columns: int, depth: int) -> int:
    steps = encoding.padded(depth) // encoding.depth_step
    lines = steps * (encoding.group_size // 8 + 1) if encoding.format == "int4" else steps + 1
    return -(-columns // PANEL_COLUMNS) * lines * _LINE_BYTES


def pack(matrix: Matrix) -> np.ndarray:
    codes = _panels(matrix.codes)
    count = len(codes)
    if matrix.encoding.format == "int4":
        eights = codes.reshape(count, PANEL_COLUMNS, -1, matrix.encoding.group_size // 8, 2, 4)
        pairs = (eights[..., 0, :] | eights[..., 1, :] << 4).transpose(0, 2, 3, 1, 4)
        ranges = np.stack([_panels(matrix.scale[..., 0]), _panels(matrix.bias[..., 0])], axis=1)
        parts = [pairs, ranges.transpose(0, 3, 1, 2)]
        return np.concatenate([_bytes(part, part.shape[:2]) for part in parts], axis=2).reshape(-1)

    header = np.zeros((count, _LINE_BYTES), np.uint8)
    log2_scales = _panels(matrix.log2_scale)[..., 0]
    header[:, :PANEL_COLUMNS] = log2_scales.view(np.uint8)
    if matrix.encoding.format == "fp16":
        body = codes.transpose(0, 2, 1)
    else:
        header[:, _FLOAT_ONLY_OFFSET] = _needs_floats(codes, log2_scales, matrix.encoding.format)
        body = codes.view(np.uint16).transpose(0, 2, 1)
    return np.concatenate([header, _bytes(body, (count,))], axis=1).reshape(-1)


def unpack(data: np.ndarray, encoding: Encoding, columns: int, depth: int) -> Matrix:
    """The inverse of ``pack``. ``data`` must hold ``packed_bytes`` bytes."""
    count = -(-columns // PANEL_COLUMNS)

    def unpanel(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array).reshape(count * PANEL_COLUMNS, -1)[:columns]

    if encoding.format == "int4":
        lines = data.reshape(count, -1, encoding.group_size // 8 + 1, _LINE_BYTES)
        pairs = lines[:, :, :-1].reshape(*lines.shape[:2], -1, PANEL_COLUMNS, 4).transpose(0, 3, 1, 2, 4)
        ranges = lines[:, :, -1].view(np.float16).transpose(0, 2, 1)
        return Matrix(
            encoding,
            depth,
            unpanel(np.stack([pairs & 15, pairs >> 4], axis=-2)),
            scale=unpanel(ranges[:, :PANEL_COLUMNS])[..., None],
            bias=unpanel(ranges[:, PANEL_COLUMNS:])[..., None],
        )
    panels = data.reshape(count, -1)
    body = panels[:, _LINE_BYTES:].view(np.uint16).reshape(count, -1, PANEL_COLUMNS).transpose(0, 2, 1)
    codes = unpanel(body).view(np.float16 if encoding.format == "fp16" else np.uint8)
    return Matrix(encoding, depth, codes, log2_scale=unpanel(panels[:, :PANEL_COLUMNS]).view(np.int8))


def _panels(array: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(array) + -len(array) % PANEL_COLUMNS, array.shape[1]), array.dtype)
    padded[: len(array)] = array
    return padded.reshape(-1, PANEL_COLUMNS, array.shape[1])


def _bytes(array: np.ndarray, leading_shape: tuple[int, ...]) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(*leading_shape, -1).view(np.uint8)


def _needs_floats(panels: np.ndarray, log2_scales: np.ndarray, format_name: str) -> np.ndarray:
    """Whether a panel holds a NaN, or a column in which 13-bit integers would round more than they keep."""
    nan_codes = np.flatnonzero(~np.isfinite(FP8_FORMATS[format_name].values)).astype(np.uint8)
    has_nan = np.logical_or.reduce([(panels == code).any(axis=(1, 2)) for code in nan_codes])
    magnitudes = panels & 0x7F
    rounded = np.count_nonzero((magnitudes > 0) & (magnitudes < _FIRST_EXACT_E4M3_CODE), axis=2)
    large = np.count_nonzero(magnitudes >= _FIRST_LARGE_E4M3_CODE, axis=2)
    # Networks have dead channels, too faint for any scale to reach. Beside live ones they do not count.
    live = (large > 0) & (log2_scales <= _LIVE_LOG2_SCALE)
    dead = (log2_scales == LOG2_SCALES[-1]) & live.any(axis=1, keepdims=True)
    return np.asarray(has_nan | ((rounded > large) & ~dead).any(axis=1))
