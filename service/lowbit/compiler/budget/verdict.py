"""Whether a plan meets the budget, allowing for sampling error in the held-back samples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lowbit.compiler.verification.comparison import energies
from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors

_STANDARD_ERRORS = 2.5
_ALLOWED_EXCESS = 1.1


@dataclass(frozen=True)
class Verdict:
    error: float
    """The worst output's relative error on the held-back samples."""
    upper_bound: float
    """An upper confidence bound on that error for other samples like them."""

    @property
    def needed_budget(self) -> float:
        return max(self.error, self.upper_bound / _ALLOWED_EXCESS)

    def meets(self, budget: float) -> bool:
        return self.needed_budget <= budget


def judge(expected: Iterable[Tensors], actual: Iterable[Tensors]) -> Verdict:
    by_output: dict[str, list[tuple[float, float]]] = {}
    try:
        for wanted, got in zip(expected, actual, strict=True):
            for name, want in wanted.items():
                if want.dtype.kind == "f":
                    by_output.setdefault(name, []).append(energies(want, got[name]))
    except InferenceError:
        return Verdict(math.inf, math.inf)
    verdicts = [_verdict(each) for each in by_output.values()] or [Verdict(0.0, 0.0)]
    return Verdict(max(each.error for each in verdicts), max(each.upper_bound for each in verdicts))


def _verdict(samples: Sequence[tuple[float, float]]) -> Verdict:
    errors, sizes = np.array(samples).T
    if not errors.any():
        return Verdict(0.0, 0.0)
    if not (np.isfinite(errors).all() and sizes.any()):
        return Verdict(math.inf, math.inf)
    ratio = errors.sum() / sizes.sum()
    # The standard error of a ratio of sums.
    spread = np.linalg.norm(errors - ratio * sizes) / sizes.sum()
    spread *= math.sqrt(len(errors) / max(1, len(errors) - 1))
    return Verdict(math.sqrt(ratio), math.sqrt(ratio + _STANDARD_ERRORS * spread))
