"""fp32 weights in the kernels' layout. It compresses nothing, and no option selects it.

It lets a convolution that stays in fp32 run on our kernels, so that images remain channels-last through it.
"""

from typing import Any

import numpy as np

from lowbit.formats.base import GraphWriter, Grid
from lowbit.formats.scaled_float import ScaledFloat


class Fp32(ScaledFloat):
    name = precision = "fp32"
    bits = 32
    depth_step = 1
    code_type = np.dtype(np.float32)
    lane_bytes = 4

    def grid(self, values: np.ndarray) -> Grid:
        return Grid(np.zeros((len(values), 1), np.int8))

    def to_codes(self, scaled: np.ndarray) -> np.ndarray:
        return scaled

    def from_codes(self, codes: np.ndarray) -> np.ndarray:
        return codes

    def export_codes(self, codes: Any, graph: GraphWriter) -> Any:
        return codes
