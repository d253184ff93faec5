"""Quantizes layers with the help of statistics of their inputs on the calibration samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowbit.compiler import Progress
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.gptq import Factor, compensate, depth_costs, factorize
from lowbit.compiler.quantization.layers import Layer
from lowbit.compiler.quantization.rounding import StoredWeight, column_blocks, root_ratio
from lowbit.compiler.quantization.statistics import Statistics, gather
from lowbit.compiler.samples.trials import Trials
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format
from lowbit.formats.registry import TIED_TABLE_FORMAT

_BLOCK_VALUES = 1 << 22
_RESTRAINTS, _TRIED_COLUMNS = (0.01, 0.1, 1.0, 10.0), 512
_MOST_DRIFT = 2.5
"""GPTQ may leave a tied table's weights with this many times the error of plain rounding."""


@dataclass
class Fit:
    """What the samples showed about one layer."""

    layer: Layer
    options: Options
    factors: Sequence[Factor]
    checking_rows: Sequence[np.ndarray]
    is_unseen: bool
    """Whether GPTQ was wanted, but the samples gave it no statistics."""

    @property
    def size_bytes(self) -> int:
        return sum(x.feedback.nbytes for x in self.factors) + sum(x.nbytes for x in self.checking_rows)

    def release(self) -> None:
        self.factors = self.checking_rows = ()

    def refine(self, stored: StoredWeight) -> StoredWeight:
        """Plain rounding, which ``stored`` holds, has decided which precision holds the weight."""
        if stored.format and stored.format.uses_gptq:
            formats = self.options.formats(stored.format.precision)
            stored = replace(_fit(self.layer, formats, self.factors), reason=stored.reason)
        return _with_output_error(self.layer, stored, self.checking_rows)


def calibrate(
    model: FloatModel, trials: Trials, layers: Sequence[Layer], options: Options, progress: Progress
) -> Iterator[Fit]:
    uses_gptq = any(each.uses_gptq for each in options.formats(options.precision))
    for statistics, sharing in gather(model, trials, layers, uses_gptq, progress):
        factors = _factors_for(sharing, statistics)
        for layer in sharing:
            is_unseen = uses_gptq and not factors and any(use.kind != "lookup" for use in layer.uses)
            yield Fit(layer, options, factors, statistics.checking_rows, is_unseen)


def _factors_for(layers: Sequence[Layer], statistics: Statistics) -> list[Factor]:
    """Factors the Hessian. For a tied table it limits how far GPTQ moves weights, since lookups read them."""
    tied = next((layer for layer in layers if layer.is_tied), None)
    if tied is None:
        return factorize(statistics)
    values = tied.matrix(slice(None, None, -(-tied.columns // _TRIED_COLUMNS)))
    try:
        plain = TIED_TABLE_FORMAT.quantize(values)
    except InvalidInputError:
        return []
    limit = _MOST_DRIFT**2 * _energy(plain.values() - values)
    for restraint in _RESTRAINTS:
        factors = factorize(statistics, restraint)
        if (
            not factors
            or _energy(compensate(values, plain.format, plain.grid, factors).values() - values) <= limit
        ):
            break
    return factors


def _fit(layer: Layer, formats: Sequence[Format], factors: Sequence[Factor]) -> StoredWeight:
    costs = depth_costs(factors, layer.depth)
    format = _best_format(layer, formats, costs)
    pieces, error, energy = [], 0.0, 0.0
    for columns in column_blocks(layer, _BLOCK_VALUES):
        values = layer.matrix(columns)
        grid = format.refine_grid(values, format.grid(values), costs)
        matrix = compensate(values, format, grid, factors) if factors else format.encode(values, grid)
        pieces.append(matrix.pack())
        error, energy = error + _energy(matrix.values() - values), energy + _energy(values)
    return StoredWeight(format, np.concatenate(pieces), root_ratio(error, energy))


def _best_format(layer: Layer, formats: Sequence[Format], costs: np.ndarray) -> Format:
    """The format with the least error. More exponent bits win only where tiny weights meet huge inputs."""
    if len(formats) == 1:
        return formats[0]
    values = layer.matrix(next(column_blocks(layer)))
    return min(formats, key=lambda each: _energy((each.quantize(values).values() - values) * np.sqrt(costs)))


def _with_output_error(
    layer: Layer, stored: StoredWeight, checking_rows: Sequence[np.ndarray]
) -> StoredWeight:
    """Adds the error of the layer's own product or lookup, on rows of the held-back samples."""
    if stored.format is None or not checking_rows:
        return stored
    rows, error, energy = np.concatenate(checking_rows), 0.0, 0.0
    for columns in column_blocks(layer, _BLOCK_VALUES):
        values = layer.matrix(columns)
        start, size = (stored.format.packed_bytes(each, layer.depth) for each in (columns.start, len(values)))
        difference = stored.format.unpack(stored.data[start : start + size], *values.shape).values() - values
        with np.errstate(all="ignore"):
            error += _output_energy(layer, difference, columns.start, rows)
            energy += _output_energy(layer, values, columns.start, rows)
    return (
        replace(stored, output_error=root_ratio(error, energy)) if 0 < energy + error < math.inf else stored
    )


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
