"""Stores one layer at one precision, with what its statistics show."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowbit.compiler.options import Options
from lowbit.compiler.quantization.calibration.compensation import Factor, compensate, depth_costs, factorise
from lowbit.compiler.quantization.calibration.ranges import fit_ranges
from lowbit.compiler.quantization.calibration.statistics import Statistics
from lowbit.compiler.quantization.compression import Stored, column_blocks, compress
from lowbit.compiler.quantization.layers import Layer
from lowbit.errors import InvalidInputError
from lowbit.formats.fp8 import FP8_FORMATS
from lowbit.kernels.layout import pack, packed_bytes, unpack
from lowbit.kernels.matrix import Encoding, Matrix, quantize

_BLOCK_VALUES = 1 << 22
_FP8_CHOICES = ("e4m3fnuz", "e5m2fnuz")
_RESTRAINTS, _TRIED_COLUMNS = (0.01, 0.1, 1.0, 10.0), 512
_MOST_DRIFT = 2.5
"""How many times further from its values than plain rounding compensation may leave a tied table."""


def factors_for(layers: Sequence[Layer], statistics: Statistics) -> list[Factor]:
    """Making up for a huge input moves the other weights far, and a tied table's lookups read those."""
    tied = next((layer for layer in layers if layer.is_tied), None)
    if tied is None:
        return factorise(statistics)
    values = tied.matrix(slice(None, None, -(-tied.columns // _TRIED_COLUMNS)))
    try:
        grid = quantize(values, Encoding(_FP8_CHOICES[0]))
    except InvalidInputError:
        return []
    limit = _MOST_DRIFT**2 * _energy(grid.values() - values)
    for restraint in _RESTRAINTS:
        factors = factorise(statistics, restraint)
        if not factors or _energy(compensate(values, grid, factors).values() - values) <= limit:
            break
    return factors


def fit(layer: Layer, options: Options, precision: str, factors: Sequence[Factor]) -> Stored:
    """As ``compress``, which decides what precision can hold the weight."""
    plain = compress(layer, options, precision)
    if plain.encoding is None or plain.encoding.format == "fp16":
        return plain
    encoding, costs = plain.encoding, depth_costs(factors, layer.depth)
    if encoding.format in FP8_FORMATS and options.fp8_format is None:
        encoding = _better_fp8(layer, costs)
    pieces, error, energy = [], 0.0, 0.0
    for columns in column_blocks(layer, _BLOCK_VALUES):
        values = layer.matrix(columns)
        grid = quantize(values, encoding)
        if encoding.format == "int4":
            grid = fit_ranges(values, grid, costs)
        matrix = compensate(values, grid, factors) if factors else grid.holding(values)
        pieces.append(pack(matrix))
        error, energy = error + _energy(matrix.values() - values), energy + _energy(values)
    return replace(
        plain, encoding=encoding, data=np.concatenate(pieces), relative_error=_ratio(error, energy)
    )


def _better_fp8(layer: Layer, costs: np.ndarray) -> Encoding:
    """More exponent bits win only where tiny weights meet huge inputs."""
    values = layer.matrix(next(column_blocks(layer)))

    def loss(encoding: Encoding) -> float:
        return _energy((quantize(values, encoding).values() - values) * np.sqrt(costs))

    return min(map(Encoding, _FP8_CHOICES), key=loss)


def with_output_error(layer: Layer, stored: Stored, statistics: Statistics) -> Stored:
    """Adds the error of the layer's own product or lookup, on rows of the held-back samples."""
    if stored.encoding is None or not statistics.checking_rows:
        return stored
    rows, error, energy = np.concatenate(statistics.checking_rows), 0.0, 0.0
    for columns in column_blocks(layer, _BLOCK_VALUES):
        values = layer.matrix(columns)
        difference = (
            _decoded(layer, stored.encoding, stored.data, columns.start, len(values)).values() - values
        )
        with np.errstate(all="ignore"):
            error += _output_energy(layer, difference, columns.start, rows)
            energy += _output_energy(layer, values, columns.start, rows)
    return replace(stored, output_error=_ratio(error, energy)) if 0 < energy + error < math.inf else stored


def _decoded(layer: Layer, encoding: Encoding, data: np.ndarray, first: int, count: int) -> Matrix:
    start, stop = (packed_bytes(encoding, columns, layer.depth) for columns in (first, first + count))
    return unpack(data[start:stop], encoding, count, layer.depth)


def _output_energy(layer: Layer, block: np.ndarray, first: int, rows: np.ndarray) -> float:
    """What ``block``, which holds the columns from ``first`` on, adds to the squared output."""
    if rows.ndim == 1:
        indices = rows.astype(np.int64) % layer.columns - first
        return _energy(block[indices[(indices >= 0) & (indices < len(block))]])
    width = layer.columns // rows.shape[1]
    return sum(
        _energy(rows[:, group] @ block[max(0, group * width - first) : (group + 1) * width - first].T)
        for group in range(first // width, (first + len(block) - 1) // width + 1)
    )


def _energy(values: np.ndarray) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _ratio(error: float, energy: float) -> float:
    return math.sqrt(error / energy) if energy else 0.0
