"""Finds the smallest plan that meets the budget on the held-back samples.

Predictions only put plans in order, and come from other samples. The held-back ones decide a single
number, how far along that order to go, which leaves the search little room to overfit them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from lowbit.compiler import Progress
from lowbit.compiler.budget.frontier import Frontier, frontier
from lowbit.compiler.budget.sensitivity import predict_squared_errors
from lowbit.compiler.budget.verdict import Verdict, judge
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.lowering import load_lowered, lower
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.samples.reference import Reference
from lowbit.errors import InvalidInputError

_FEW_SAMPLES = 8
_GUESSES = 6
_CLOSE_ENOUGH = 1.005
"""Each measurement runs every held-back sample, which a smaller gain in bytes is not worth."""


@dataclass(frozen=True)
class BudgetSearch:
    """Its predictions are made once, and serve any number of budgets."""

    model: FloatModel
    reference: Reference
    narrowest: Plan
    options: Options
    progress: Progress

    def meet(self, budget: float) -> Plan:
        if not any(spec.numpy_dtype.kind == "f" for spec in self.model.outputs):
            raise InvalidInputError("max_error limits float outputs, and the model has none; leave it out.")
        plan = self.narrowest
        if not self._judge(plan).meets(budget):
            widest = self._widened([len(choices) - 1 for choices in plan.choices.values()])
            self._check_reachable(widest, budget)
            plan = self._search(budget) or widest
        if (samples := len(self.reference.checking)) >= _FEW_SAMPLES:
            return plan
        note = (
            f"The budget was checked on only {samples} held-back samples, so it may not hold on others;"
            f" calibrate on {4 * _FEW_SAMPLES} or more."
        )
        return replace(plan, notes=[*plan.notes, note])

    @cached_property
    def _frontier(self) -> Frontier:
        layers, choices = {layer.name: layer for layer in self.narrowest.layers}, self.narrowest.choices
        sizes = [[each.size_bytes(layers[name]) for each in choices[name]] for name in choices]
        errors = predict_squared_errors(
            self.model, self.reference, choices, self.options.exact, self.progress
        )
        return frontier(sizes, errors)

    def _search(self, budget: float) -> Plan | None:
        """Tries the plan that the predictions favour, corrected by the last measurement; then it bisects."""
        plans = self._frontier
        failing, passing, allowed, best = -1, len(plans.picks), budget, None
        for attempt in count():
            is_close = best and plans.sizes[passing] <= plans.sizes[failing + 1] * _CLOSE_ENOUGH
            if passing - failing == 1 or is_close:
                break
            self.progress("Meeting the error budget", 1 - 0.7**attempt)
            guess = int(np.sum(plans.errors > allowed)) if attempt < _GUESSES else (failing + passing) // 2
            smaller = int(np.sum(plans.sizes * _CLOSE_ENOUGH < plans.sizes[passing])) if best else passing
            index = max(failing + 1, min(guess, smaller - 1))
            verdict = self._judge(plan := self._widened(plans.picks[index]))
            if verdict.meets(budget):
                passing, best = index, plan
            else:
                failing = index
            needed = verdict.needed_budget
            allowed = plans.errors[index] * budget / needed / _CLOSE_ENOUGH if verdict.error else math.inf
        return best

    def _judge(self, plan: Plan) -> Verdict:
        return judge(*self.reference.beside(load_lowered(lower(self.model, plan, self.options), plan)))

    def _widened(self, picks: Sequence[int]) -> Plan:
        widened = {
            name: replace(choices[pick], reason="it was widened to meet --max-error")
            for (name, choices), pick in zip(self.narrowest.choices.items(), picks, strict=True)
            if pick
        }
        return replace(self.narrowest, weights={**self.narrowest.weights, **widened})

    def _check_reachable(self, widest: Plan, budget: float) -> None:
        if (error := self._judge(widest).error) <= budget:
            return
        fixes = ["raise it"]
        if self.options.activations:
            fixes.append("drop --activations")
        if any(widest.weights[spec.name].format for spec in widest.variables):
            fixes.append("--keep the variables, whose format it never changes")
        raise InvalidInputError(
            f"max_error is {budget:g}, but the error is {error:.3g} even with no constant weight compressed;"
            f" {', or '.join(fixes)}."
        )
