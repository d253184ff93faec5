"""From plain rounding to the plan that is written: calibrate, widen, then choose the arithmetic."""

from dataclasses import replace

from lowbit.compiler import Progress
from lowbit.compiler.budget.decisions import before_decisions
from lowbit.compiler.budget.floor import hold_floor, self_calibrate
from lowbit.compiler.budget.integers import request_integers
from lowbit.compiler.budget.judge import Judge
from lowbit.compiler.budget.limits import limits_of, meet_limits
from lowbit.compiler.budget.search import Search
from lowbit.compiler.quantization.plan import Plan, calibrated
from lowbit.compiler.samples.trials import Answered, answer
from lowbit.compiler.verification.comparison import Meanings


def refine(judge: Judge, plain: Plan, progress: Progress) -> Plan:
    options, trials = judge.options, judge.trials
    if not (options.limits or (plain.choices and trials.checking.feeds)):
        return plain
    progress("Checking the accuracy", 0.0)
    if trials.is_real:
        plain = calibrated(judge.model, trials, plain, options, progress)
    if options.limits:
        best = meet_limits(Search(judge, judge.measure(plain), progress), limits_of(options))
    elif options.floor is None:
        best = judge.measure(plain)
    else:
        inner = _judging_scores(judge, plain)
        best = inner.measure(plain)
        best = best if trials.is_real else self_calibrate(inner, best, options.floor, progress)
        best = hold_floor(inner, best, options.floor, progress)
    return request_integers(judge, best)


def _judging_scores(judge: Judge, plan: Plan) -> Judge:
    if (cut := before_decisions(judge.model, plan.layers)) is None:
        return judge
    checking = answer(cut.load(), judge.trials.checking.feeds, judge.trials.padding)
    inner = (x.name or "" for x in cut.ir.graph.outputs if x.name not in {each.name for each in cut.outputs})
    meanings: Meanings = {**dict.fromkeys(inner, "logits"), **judge.trials.meanings}
    trials = replace(judge.trials, checking=checking, altered=Answered(), meanings=meanings)
    return replace(judge, cut=cut, trials=trials)
