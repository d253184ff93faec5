"""For --max-error: finds the smallest plan that meets the budget on the held-back samples.

Predictions only put plans in order, and come from other samples. The held-back ones decide a single
number, how far along that order to go, which leaves the search little room to fit itself to them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from lowbit.compiler.job import Job
from lowbit.compiler.quantization.calibration.frontier import Frontier, frontier
from lowbit.compiler.quantization.calibration.sensitivity import predict_squared_errors
from lowbit.compiler.quantization.calibration.verdict import judge
from lowbit.compiler.quantization.compression import Stored
from lowbit.errors import InvalidInputError

_FEW_SAMPLES = 8
_GUESSES = 6
_CLOSE_ENOUGH = 1.005
"""Each measurement runs every held-back sample, which a smaller gain in bytes is not worth."""


def meet_budget(job: Job) -> None:
    budget = job.options.max_error
    assert budget is not None
    if not any(spec.numpy_dtype.kind == "f" for spec in job.outputs):
        raise InvalidInputError("max_error limits float outputs, and the model has none; leave it out.")
    if job.checking_samples < _FEW_SAMPLES:
        job.notes.append(
            f"The budget was checked on only {job.checking_samples} held-back samples, so it may not hold on"
            f" others; calibrate on {4 * _FEW_SAMPLES} or more."
        )
    job.plan.update({name: choices[0] for name, choices in job.choices.items()})
    if judge(job, job.plan).meets(budget):
        return
    widest = _plan(job, [len(choices) - 1 for choices in job.choices.values()])
    _check_reachable(job, widest, budget)
    source_bytes = {layer.name: layer.array.nbytes for layer in job.layers}
    sizes = [
        [each.data.size if each.format else source_bytes[name] for each in choices]
        for name, choices in job.choices.items()
    ]
    job.predicted = job.predicted or predict_squared_errors(job)
    job.plan = _search(job, frontier(sizes, job.predicted), budget) or widest


def _search(job: Job, plans: Frontier, budget: float) -> dict[str, Stored] | None:
    """Goes where the predictions point, corrected by the last measurement. If they mislead, it bisects."""
    failing, passing, allowed, best = -1, len(plans.picks), budget, None
    for attempt in count():
        if passing - failing == 1 or (
            best and plans.sizes[passing] <= plans.sizes[failing + 1] * _CLOSE_ENOUGH
        ):
            break
        job.progress("Meeting the error budget", 1 - 0.7**attempt)
        guess = int(np.sum(plans.errors > allowed)) if attempt < _GUESSES else (failing + passing) // 2
        smaller = int(np.sum(plans.sizes * _CLOSE_ENOUGH < plans.sizes[passing])) if best else passing
        index = max(failing + 1, min(guess, smaller - 1))
        verdict = judge(job, plan := _plan(job, plans.picks[index]))
        if verdict.meets(budget):
            passing, best = index, plan
        else:
            failing = index
        allowed = (
            plans.errors[index] * budget / verdict.needed_budget / _CLOSE_ENOUGH
            if verdict.error
            else math.inf
        )
    return best


def _plan(job: Job, picks: Sequence[int]) -> dict[str, Stored]:
    widened = {
        name: replace(choices[pick], reason="it was widened to meet --max-error")
        for (name, choices), pick in zip(job.choices.items(), picks, strict=True)
        if pick
    }
    return {**job.plan, **widened}


def _check_reachable(job: Job, widest: dict[str, Stored], budget: float) -> None:
    if (error := judge(job, widest).error) <= budget:
        return
    fixes = ["raise it"]
    if job.options.round_activations:
        fixes.append("drop --activations")
    if any(job.plan[name].format for name in job.variables):
        fixes.append("--keep the variables, whose format it never changes")
    raise InvalidInputError(
        f"max_error is {budget:g}, but the error is {error:.3g} even with no constant weight compressed;"
        f" {', or '.join(fixes)}."
    )
