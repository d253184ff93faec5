"""Finds the cheapest plan whose outputs pass a test on the checking samples.

Predictions only put plans in order, and come from other samples. The checking ones decide a single
number, how far along that order to go, which leaves the search little room to overfit them.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from lowbit.compiler import Progress
from lowbit.compiler.budget.frontier import Frontier, frontier
from lowbit.compiler.budget.judge import Judge, Measured
from lowbit.compiler.budget.sensitivity import multiplications, predict_squared_errors
from lowbit.compiler.quantization.plan import Plan
from lowbit.report.data import OutputReport

Excess = Callable[[tuple[OutputReport, ...]], float]
"""About how many times too large the error is. A plan passes at 1 or less."""
_GUESSES = 6
_FEWEST_RUNS, _MOST_MULTIPLICATIONS = 24, 1 << 38
_FASTEST_BITS = 8
"""Narrower weights are multiplied no faster than these, and wider ones take longer in proportion."""


@dataclass(frozen=True)
class Search:
    """Its predictions are made once, and serve any number of tests."""

    judge: Judge
    narrowest: Measured
    progress: Progress
    values_speed: bool = False
    """Whether a plan's cost counts its running time beside its bytes, and a large model gets fewer runs."""

    @cached_property
    def widest(self) -> Measured:
        return self.judge.measure(self._widened([-1] * len(self.narrowest.plan.choices), ""))

    def cheapest(self, excess: Excess, reason: str, close_enough: float) -> Measured:
        """Tries the plan that the predictions favour, corrected by the last measurement; then it bisects.

        Each measurement runs every checking sample, so it stops within a factor ``close_enough`` of the best.
        """
        plans, last = self._frontier, excess(self.narrowest.outputs)
        failing, passing, index, best = 0, len(plans.picks), 0, None
        pinned = np.zeros_like(self._unseen)
        for attempt in count():
            is_close = best and plans.sizes[passing] <= plans.sizes[failing + 1] * close_enough
            if passing - failing <= 1 or is_close:
                break
            self.progress("Widening layers", 1 - 0.7**attempt)
            guess = (failing + passing) // 2
            if attempt < _GUESSES and 0 < last < math.inf:
                guess = int(np.sum(plans.errors > plans.errors[index] / last / close_enough))
            smaller = int(np.sum(plans.sizes * close_enough < plans.sizes[passing])) if best else passing
            index = max(failing + 1, min(guess, smaller - 1))
            picks = np.where(pinned, -1, plans.picks[index])
            measured = self.judge.measure(self._widened(picks, reason))
            if excess(measured.outputs) == math.inf and (self._unseen & ~pinned).any():
                measured = self.judge.measure(self._widened(np.where(self._unseen, -1, picks), reason))
                pinned = self._unseen if excess(measured.outputs) < math.inf else pinned
            if (last := excess(measured.outputs)) <= 1:
                passing, best = index, measured
            else:
                failing = index
        return best or self.widest._replace(plan=self._widened([-1] * plans.picks.shape[1], reason))

    @cached_property
    def _frontier(self) -> Frontier:
        return frontier(*self._costs_and_errors)

    @cached_property
    def _unseen(self) -> np.ndarray:
        """Which layers changed nothing on the ranking samples, and so come last in the order.

        One that acts through a rounding, as on the durations of speech, may still change an output's shape.
        """
        return np.array([not each[0] for each in self._costs_and_errors[1]], bool)

    @cached_property
    def _costs_and_errors(self) -> tuple[list[list[int]], list[list[float]]]:
        choices = self.narrowest.plan.choices
        costs = [np.array([each.size_bytes for each in ways]) for ways in choices.values()]
        most_runs = len(choices)
        if self.values_speed:  # Twice the time then costs as much as twice the bytes.
            counts = multiplications(self.judge, self.narrowest.plan)
            most_runs = min(most_runs, max(_FEWEST_RUNS, _MOST_MULTIPLICATIONS // max(1, sum(counts))))
            bytes_each = sum(each[0] for each in costs) / max(1, sum(counts))
            for cost, ways, work in zip(costs, choices.values(), counts, strict=True):
                bits = np.array([max(_FASTEST_BITS, x.format.bits if x.format else 32) for x in ways])
                cost += (bytes_each * work * bits / _FASTEST_BITS).astype(cost.dtype)
        errors = predict_squared_errors(self.judge, self.narrowest.plan, most_runs, self.progress)
        return [each.tolist() for each in costs], errors

    def _widened(self, picks: Iterable[int], reason: str) -> Plan:
        plan = self.narrowest.plan
        widened = {
            name: replace(choices[pick].stored(), reason=reason)
            for (name, choices), pick in zip(plan.choices.items(), picks, strict=True)
            if pick
        }
        return replace(plan, weights={**plan.weights, **widened})
