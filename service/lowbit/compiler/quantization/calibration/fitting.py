"""Stores one layer at one precision, with what its statistics show."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lowbit.compiler.options import Options
from lowbit.compiler.quantization.calibration.compensation import Factor, compensate, depth_costs, factorise
from lowbit.compiler.quantization.calibration.statistics import Statistics
from lowbit.compiler.quantization.compression import Stored, column_blocks, compress
from lowbit.compiler.quantization.layers import Layer
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format, Matrix
from lowbit.formats.registry import TIED_TABLE_FORMAT

_BLOCK_VALUES = 1 << 22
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
        plain = TIED_TABLE_FORMAT.quantize(values)
    except InvalidInputError:
        return []
    limit = _MOST_DRIFT**2 * _energy(plain.values() - values)
    for restraint in _RESTRAINTS:
        factors = factorise(statistics, restraint)
        if (
            not factors
            or _energy(compensate(values, plain.format, plain.grid, factors).values() - values) <= limit
        ):
            break
    return factors


def fit(layer: Layer, options: Options, precision: str, factors: Sequence[Factor]) -> Stored:
    """As ``compress``, which decides what precision can hold the weight."""
    plain = compress(layer, options, precision)
    if plain.format is None or not plain.format.uses_gptq:
        return plain
    costs = depth_costs(factors, layer.depth)
    format = _best_format(layer, options.formats(plain.format.precision), costs)
    pieces, error, energy = [], 0.0, 0.0
    for columns in column_blocks(layer, _BLOCK_VALUES):
        values = layer.matrix(columns)
        grid = format.refine_grid(values, format.grid(values), costs)
        matrix = compensate(values, format, grid, factors) if factors else format.encode(values, grid)
        pieces.append(matrix.pack())
        error, energy = error + _energy(matrix.values() - values), energy + _energy(values)
    return replace(plain, format=format, data=np.concatenate(pieces), relative_error=_ratio(error, energy))


def _best_format(layer: Layer, formats: Sequence[Format], costs: np.ndarray) -> Format:
    """Of one precision's formats. In fp8, more exponent bits win only where tiny weights meet huge inputs."""
    if len(formats) == 1:
        return formats[0]
    values = layer.matrix(next(column_blocks(layer)))
    return min(formats, key=lambda each: _energy((each.quantize(values).values() - values) * np.sqrt(costs)))


def with_output_error(layer: Layer, stored: Stored, statistics: Statistics) -> Stored:
    """Adds the error of the layer's own product or lookup, on rows of the held-back samples."""
    if stored.format is None or not statistics.checking_rows:
        return stored
    rows, error, energy = np.concatenate(statistics.checking_rows), 0.0, 0.0
    for columns in column_blocks(layer, _BLOCK_VALUES):
        values = layer.matrix(columns)
        difference = _decoded(layer, stored.format, stored.data, columns.start, len(values)).values() - values
        with np.errstate(all="ignore"):
            error += _output_energy(layer, difference, columns.start, rows)
            energy += _output_energy(layer, values, columns.start, rows)
    return replace(stored, output_error=_ratio(error, energy)) if 0 < energy + error < math.inf else stored


def _decoded(layer: Layer, format: Format, data: np.ndarray, first: int, count: int) -> Matrix:
    start, stop = (format.packed_bytes(columns, layer.depth) for columns in (first, first + count))
    return format.unpack(data[start:stop], count, layer.depth)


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
