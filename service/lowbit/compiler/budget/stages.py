"""From plain rounding to the plan that is written: calibrate, widen, then choose the arithmetic."""

from lowbit.compiler import Progress
from lowbit.compiler.budget.floor import hold_floor, self_calibrate
from lowbit.compiler.budget.integers import request_integers
from lowbit.compiler.budget.judge import Judge
from lowbit.compiler.budget.limits import limits_of, meet_limits
from lowbit.compiler.budget.search import Search
from lowbit.compiler.quantization.plan import Plan, calibrated


def refine(judge: Judge, plain: Plan, progress: Progress) -> Plan:
    options, trials = judge.options, judge.trials
    if not (options.limits or (plain.choices and trials.checking.feeds)):
        return plain
    progress("Checking the accuracy", 0.0)
    best = judge.measure(
        calibrated(judge.model, trials, plain, options, progress) if trials.is_real else plain
    )
    if options.limits:
        best = meet_limits(Search(judge, best, progress), limits_of(options))
    elif options.floor is not None:
        best = best if trials.is_real else self_calibrate(judge, best, options.floor, progress)
        best = hold_floor(judge, best, options.floor, progress)
    return request_integers(judge, best)
