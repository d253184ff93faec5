"""GPTQ: rounds a matrix for the least error in its products, rather than in each weight.

Inputs are correlated, so the error of one rounded weight can be partly undone by moving those not yet
rounded. This is the LDL form of Frantar et al. (2022), which needs no inverse: with
H = U D U^T and U unit upper triangular, weight k is rounded from w[k] + sum(U[j, k] * error[j], j < k),
and the layer's squared error is then the sum of D[k] times the square of each step's own rounding error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowbit.compiler.quantization.statistics import Statistics
from lowbit.formats.base import Format, Grid, Matrix

_BLOCK, _CHOLESKY_BLOCK = 64, 128
_LEAST_DAMPING, _DAMPING_PER_DEPTH = 0.01, 0.3


@dataclass(frozen=True)
class Factor:
    """One span of a Hessian, factored."""

    order: np.ndarray
    """Depths in the order of rounding: the largest inputs first, while most others can still compensate."""
    feedback: np.ndarray
    """U transposed, in that order."""
    costs: np.ndarray
    """D, in that order."""


def factorize(statistics: Statistics, restraint: float = 0.0) -> list[Factor]:
    """Factors each span, or none if an input was zero or not finite. ``restraint`` adds damping."""
    factors = []
    for span, hessian in zip(statistics.spans, statistics.hessians, strict=False):
        energies = hessian.diagonal().astype(np.float64)
        if not (np.isfinite(energies).all() and energies.any()):
            return []
        order = np.argsort(-energies, kind="stable")
        backwards = order[::-1]
        damped = hessian.take(backwards, axis=0).take(backwards, axis=1)
        peak = float(energies.max())
        damped /= peak
        energies /= peak
        # The fewer the rows, the more of what looks like correlation is chance. The median, unlike the
        # mean, is not raised by the few huge channels that transformers have.
        damping = _LEAST_DAMPING + _DAMPING_PER_DEPTH * len(order) / statistics.rows
        typical = np.median(energies[energies > 0])
        floor = damping * typical + restraint * energies.mean()
        damped[np.diag_indices(len(order))] += floor + _LEAST_DAMPING * energies[backwards]
        upper = _cholesky(damped)[::-1, ::-1]
        roots = upper.diagonal().copy()
        upper /= roots
        factors.append(
            Factor(order + span.start, np.ascontiguousarray(upper.T), peak * roots.astype(np.float64) ** 2)
        )
    return factors


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower factor, in place. Damping makes float32 enough, whereas NumPy would widen it all."""
    for start in range(0, len(matrix), _CHOLESKY_BLOCK):
        block = slice(start, start + _CHOLESKY_BLOCK)
        panel = matrix[start:, block] - matrix[start:, :start] @ matrix[block, :start].T
        corner = np.linalg.cholesky(panel[:_CHOLESKY_BLOCK].astype(np.float64))
        matrix[:start, block], matrix[block, block] = 0, corner
        if len(panel) > _CHOLESKY_BLOCK:
            matrix[block.stop :, block] = panel[_CHOLESKY_BLOCK:] @ np.linalg.inv(corner).T.astype(np.float32)
    return matrix


def depth_costs(factors: Sequence[Factor], depth: int) -> np.ndarray:
    """How much a rounding error at each depth matters, relative to the worst."""
    costs = np.ones(depth)
    for factor in factors:
        costs[factor.order] = factor.costs
    return np.asarray(costs / costs.max(), np.float32)


def compensate(values: np.ndarray, format: Format, grid: Grid, factors: Sequence[Factor]) -> Matrix:
    """Rounds ``values`` to the grid, passing each error on to the weights not yet rounded."""
    nearest, targets = format.rounder(grid), np.array(values.T, order="C")
    for factor in factors:
        weights = targets[factor.order]
        errors = np.empty_like(weights)
        for start in range(0, len(weights), _BLOCK):
            block = slice(start, start + _BLOCK)
            moved = weights[block] + factor.feedback[block, :start] @ errors[:start]
            for step, target in enumerate(moved, start):
                target += factor.feedback[step, start:step] @ errors[start:step]
                depth = factor.order[step]
                targets[depth] = nearest(depth, target)
                np.subtract(weights[step], targets[depth], out=errors[step])
    return format.encode(np.ascontiguousarray(targets.T), grid)
