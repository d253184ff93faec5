"""The accuracy floor: with no limit given, layers are widened until the error is within it."""

import math
from dataclasses import replace

from lowbit.compiler import Progress
from lowbit.compiler.budget.judge import Judge, Measured, largest_error
from lowbit.compiler.budget.search import Search
from lowbit.compiler.quantization.plan import calibrated

_CLOSE_ENOUGH = 1.04
_PLAIN_ERROR = 0.05
"""Plain rounding is good enough if its error is within both this and the floor."""


def self_calibrate(judge: Judge, plain: Measured, floor: float, progress: Progress) -> Measured:
    """Fits the rounding to the synthetic samples, where that is needed and helps on those of other kinds."""
    formats = (choices[0].format for choices in plain.plan.choices.values())
    if plain.error <= min(_PLAIN_ERROR, floor) or not any(each and each.uses_gptq for each in formats):
        return plain
    fitted = judge.measure(calibrated(judge.model, judge.trials, plain.plan, judge.options, progress))
    return fitted if fitted.error < plain.error else plain


def hold_floor(judge: Judge, narrowest: Measured, floor: float, progress: Progress) -> Measured:
    """What widening cannot remove, such as the error of variables, is allowed on top of the floor."""
    if narrowest.error <= floor or not narrowest.plan.choices:
        return narrowest
    search = Search(judge, narrowest, progress, values_speed=True)
    allowed = math.hypot(floor, search.widest.error)
    if narrowest.error <= allowed:
        return narrowest
    reason = f"it was widened to keep the error within {floor:g}"
    best = search.cheapest(lambda outputs: largest_error(outputs) / allowed, reason, _CLOSE_ENOUGH)
    count, precision = sum(x.reason == reason for x in best.plan.weights.values()), judge.options.precision
    worst = max(narrowest.outputs, key=lambda each: largest_error((each,)))
    fault = worst.problem or f"its error was {worst.relative_error:.3g}"
    note = (
        f"{count} of {len(best.plan.choices)} layers were widened for the sake of {worst.name!r}: with none"
        f" widened, {fault}, and the floor of {precision} is {floor:g}. --calibration none widens nothing."
    )
    return best._replace(plan=replace(best.plan, notes=[*best.plan.notes, note]))
