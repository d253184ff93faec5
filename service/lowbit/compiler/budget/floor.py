"""The accuracy floor: with no limit given, layers are widened until the error is within it."""

import math
from dataclasses import replace

from lowbit.compiler import Progress
from lowbit.compiler.budget.judge import Judge, Measured, largest_error
from lowbit.compiler.budget.search import Search
from lowbit.compiler.quantization.plan import calibrated
from lowbit.errors import InvalidInputError
from lowbit.report.data import OutputReport

_CLOSE_ENOUGH = 1.04
_PLAIN_ERROR = 0.05
"""Plain rounding is good enough if its error is within both this and the floor."""


def self_calibrate(judge: Judge, plain: Measured, floor: float, progress: Progress) -> Measured:
    """Fits the rounding to the synthetic samples, where that is needed and helps on those of other kinds."""
    formats = (choices[0].format for choices in plain.plan.choices.values())
    if plain.error <= min(_PLAIN_ERROR, floor) or not any(each and each.uses_gptq for each in formats):
        return plain
    try:
        fitted = judge.measure(calibrated(judge.model, judge.trials, plain.plan, judge.options, progress))
    except InvalidInputError:  # The model refused a synthetic sample. Widening alone will hold the floor.
        return plain
    return fitted if fitted.error < plain.error else plain


def hold_floor(judge: Judge, narrowest: Measured, floor: float, progress: Progress) -> Measured:
    """What widening cannot remove, such as the error of variables, is allowed on top of the floor."""
    if narrowest.error <= floor or not narrowest.plan.choices:
        return narrowest
    search = Search(judge, narrowest, progress, values_speed=True)
    reason = f"it was widened to keep the error within {floor:g}"
    allowed = {each.name: floor for each in narrowest.outputs}

    def excess(outputs: tuple[OutputReport, ...]) -> float:
        reachable = (each for each in outputs if allowed[each.name] < math.inf)
        return max((largest_error((each,)) / allowed[each.name] for each in reachable), default=0.0)

    has_other_errors = judge.options.activations or narrowest.plan.variables
    best = narrowest if has_other_errors else search.cheapest(excess, reason, _CLOSE_ENOUGH)
    if excess(best.outputs) > 1:
        allowed |= {each.name: math.hypot(floor, largest_error((each,))) for each in search.widest.outputs}
        if excess(narrowest.outputs) <= 1:
            return narrowest
        best = search.cheapest(excess, reason, _CLOSE_ENOUGH)
    count, precision = sum(x.reason == reason for x in best.plan.weights.values()), judge.options.precision
    worst = max(narrowest.outputs, key=lambda each: excess((each,)))
    is_output = any(each.name == worst.name for each in judge.model.outputs)
    subject = f"the output {worst.name!r}" if is_output else "the scores behind the outputs"
    fault = worst.problem or f"the error was {worst.relative_error:.3g}"
    note = (
        f"{count} of {len(best.plan.choices)} layers were widened (stored with more bits) for {subject}."
        f" Without that, {fault}, and {precision} allows {floor:g}. --calibration none turns widening off."
    )
    return best._replace(plan=replace(best.plan, notes=[*best.plan.notes, note]))
