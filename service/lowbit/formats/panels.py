"""Panels, the unit of the kernels' byte layout: 16 columns, stored as 64-byte lines along the depth.

Panels are independent, so a large matrix can be packed a block of columns at a time and joined.
"""

import numpy as np

PANEL_COLUMNS = 16
LINE_BYTES = 64
FLOAT_ONLY_BYTE = 16
"""In a panel's header: 1 if the integer kernels cannot hold the panel's values."""
FORMAT_DATA_BYTE = 32
"""In a panel's header: where a format's own data starts."""


def panel_count(columns: int) -> int:
    return -(-columns // PANEL_COLUMNS)


def to_panels(array: np.ndarray) -> np.ndarray:
    """(columns, n) as (panels, 16, n), with the last panel padded with zeros."""
    padded = np.zeros((panel_count(len(array)) * PANEL_COLUMNS, array.shape[1]), array.dtype)
    padded[: len(array)] = array
    return padded.reshape(-1, PANEL_COLUMNS, array.shape[1])


def from_panels(array: np.ndarray, columns: int) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(len(array) * PANEL_COLUMNS, -1)[:columns]


def interleave(panels: np.ndarray, lane_bytes: int) -> np.ndarray:
    """(panels, 16, n) as (panels, bytes), in which the columns take turns of ``lane_bytes`` each."""
    lanes = panels.view(f"u{lane_bytes}").transpose(0, 2, 1)
    return np.ascontiguousarray(lanes).reshape(len(panels), -1).view(np.uint8)


def deinterleave(data: np.ndarray, lane_bytes: int, columns: int) -> np.ndarray:
    """The inverse of ``interleave``, as (columns, bytes)."""
    lanes = data.view(f"u{lane_bytes}").reshape(len(data), -1, PANEL_COLUMNS).transpose(0, 2, 1)
    return from_panels(lanes, columns).view(np.uint8)
