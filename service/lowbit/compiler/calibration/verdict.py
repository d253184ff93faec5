"""Whether a plan meets the budget, allowing for the luck of the held-back samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lowbit.compiler.comparison import compare, worst_error
from lowbit.compiler.compression import Stored
from lowbit.compiler.job import Job
from lowbit.errors import InferenceError

_STANDARD_ERRORS = 2.5
_ALLOWED_EXCESS = 1.1


@dataclass(frozen=True)
class Verdict:
    error: float
    """The worst output's relative error on the held-back samples."""
    upper_bound: float
    """What it could plausibly be on other samples like them."""

    def meets(self, budget: float) -> bool:
        return self.error <= budget and self.upper_bound <= budget * _ALLOWED_EXCESS


def judge(job: Job, plan: Mapping[str, Stored]) -> Verdict:
    energies: dict[str, list[tuple[float, float]]] = {}
    try:
        for expected, actual in zip(*job.checked_answers(plan), strict=True):
            for name, want in expected.items():
                if want.dtype.kind == "f":
                    energies.setdefault(name, []).append(_energies(want, actual[name]))
    except InferenceError:
        return Verdict(math.inf, math.inf)
    verdicts = [_verdict(each) for each in energies.values()] or [Verdict(0.0, 0.0)]
    return Verdict(max(each.error for each in verdicts), max(each.upper_bound for each in verdicts))


def _energies(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """One sample's squared error and squared output, as the report counts them."""
    ordinary = np.abs(expected) < np.finfo(expected.dtype).max / 4
    energy = float(np.square(expected[ordinary], dtype=np.float64).sum())
    if not energy and expected.shape == actual.shape:
        error = float(np.square(actual[ordinary], dtype=np.float64).sum())
    else:
        error = worst_error(compare([{"": expected}], [{"": actual}])) ** 2 * (energy or 1)
    return error, energy


def _verdict(samples: Sequence[tuple[float, float]]) -> Verdict:
    errors, energies = np.array(samples).T
    if not errors.any():
        return Verdict(0.0, 0.0)
    if not (np.isfinite(errors).all() and energies.any()):
        return Verdict(math.inf, math.inf)
    ratio = errors.sum() / energies.sum()
    # The standard error of a ratio of sums.
    spread = np.linalg.norm(errors - ratio * energies) / energies.sum()
    spread *= math.sqrt(len(errors) / max(1, len(errors) - 1))
    return Verdict(math.sqrt(ratio), math.sqrt(ratio + _STANDARD_ERRORS * spread))
