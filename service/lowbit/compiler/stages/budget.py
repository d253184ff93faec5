"""For --max-error: finds the smallest plan that meets the budget on the held-back samples.

Predictions only put plans in order, and come from other samples. The held-back ones decide a single
number, how far along that order to go, which leaves the search little room to fit itself to them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from lowbit.compiler.calibration.frontier import frontier
from lowbit.compiler.calibration.sensitivity import predict_squared_errors
from lowbit.compiler.calibration.verdict import judge
from lowbit.compiler.compression import Stored
from lowbit.compiler.job import Job
from lowbit.errors import InvalidInputError

_FEW_SAMPLES = 8


def meet_budget(job: Job) -> None:
    budget = job.options.max_error
    if budget is None:
        return
    if not any(spec.numpy_dtype.kind == "f" for spec in job.outputs):
        raise InvalidInputError("max_error limits float outputs, and the model has none; leave it out.")
    if job.checking_samples < _FEW_SAMPLES:
        job.notes.append(
            f"The budget was checked on only {job.checking_samples} held-back samples, so it may not hold on"
            f" others; calibrate on {4 * _FEW_SAMPLES} or more."
        )
    if judge(job, job.plan).meets(budget):
        return
    best = _plan(job, [len(choices) - 1 for choices in job.choices.values()])
    _check_reachable(job, best, budget)
    source_bytes = {layer.name: layer.array.nbytes for layer in job.layers}
    sizes = [
        [each.data.size if each.encoding else source_bytes[name] for each in choices]
        for name, choices in job.choices.items()
    ]
    plans = frontier(sizes, predict_squared_errors(job))
    failing, passing = -1, len(plans)
    while passing - failing > 1:
        job.progress("Meeting the error budget", 1 - math.log(passing - failing) / math.log(len(plans) + 1))
        middle = (failing + passing) // 2
        if judge(job, plan := _plan(job, plans[middle])).meets(budget):
            passing, best = middle, plan
        else:
            failing = middle
    job.plan = best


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
    if any(job.plan[name].encoding for name in job.variables):
        fixes.append("--keep the variables, whose format it never changes")
    raise InvalidInputError(
        f"max_error is {budget:g}, but the error is {error:.3g} even with no constant weight compressed;"
        f" {', or '.join(fixes)}."
    )
