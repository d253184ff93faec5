"""For --max-error, --min-agreement and --min-cosine: finds the smallest plan that meets them."""

from dataclasses import replace

from lowbit.compiler.budget.judge import Measured
from lowbit.compiler.budget.search import Search
from lowbit.compiler.options import Options, flag
from lowbit.compiler.samples.trials import Trials
from lowbit.compiler.verification.comparison import compare
from lowbit.compiler.verification.limits import FEWEST_SAMPLES, Limits
from lowbit.errors import OptionError

_CLOSE_ENOUGH = 1.005


def limits_of(options: Options) -> Limits:
    return Limits(**options.limits)


def check_limits_can_be_shown(trials: Trials, options: Options) -> None:
    """Refuses before any work is spent, from the figures that a nearly exact bundle would have."""
    expected = trials.checking.expected
    nearly = (
        {k: x * x.dtype.type(0.999) if x.dtype.kind == "f" else x for k, x in y.items()} for y in expected
    )
    limits_of(options).check_can_be_shown(
        compare(expected, nearly, trials.meanings), len(expected), held_back=True
    )


def meet_limits(search: Search, limits: Limits) -> Measured:
    best = search.narrowest
    if limits.excess(best.outputs) > 1:
        _check_reachable(search, limits)
        flags = " and ".join(map(flag, limits.given))
        best = search.cheapest(limits.excess, f"it was widened to meet {flags}", _CLOSE_ENOUGH)
    if (samples := len(search.judge.trials.checking.feeds)) >= FEWEST_SAMPLES:
        return best
    note = (
        f"The limit was checked on only {samples} held-back samples, so it may not hold on others;"
        f" calibrate on {4 * FEWEST_SAMPLES} or more."
    )
    return best._replace(plan=replace(best.plan, notes=[*best.plan.notes, note]))


def _check_reachable(search: Search, limits: Limits) -> None:
    plan, outputs = search.widest
    for check in (each for each in limits.checks(outputs) if each.excess > 1):
        fixes = ["relax it"]
        if search.judge.options.activations:
            fixes.append("drop --activations")
        if any(plan.weights[spec.name].format for spec in plan.variables):
            fixes.append("name the variables in --keep, since they are never widened")
        raise OptionError(
            f"{check.option} is {limits.given[check.option]:g}, but for {check.output!r} {check.finding}"
            f" even with no constant weight compressed; {', or '.join(fixes)}."
        )
