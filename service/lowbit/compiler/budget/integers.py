"""Puts fp16 weights on the faster integer kernels, if the model is seen to lose next to nothing by it."""

import math
from dataclasses import replace

from lowbit.compiler.budget.judge import Judge, Measured
from lowbit.compiler.budget.limits import limits_of
from lowbit.compiler.lowering import lower
from lowbit.compiler.options import FLOORS
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.verification.comparison import worst_error

MOST_ERROR = 0.005
"""The relative error that any whole output may have against the source model's."""
_MOST_GROWTH = 1.02
"""Beside narrower layers the error is larger anyway, and may grow by this factor."""


def request_integers(judge: Judge, floats: Measured) -> Plan:
    """The plan with integers, or as it was if they cost too much or nothing could be measured."""
    model, options, plan = judge.model, judge.options, floats.plan
    formats = [x.format for name, x in plan.weights.items() if x.format and name not in model.variables]
    if options.exact or not any(each.integers_on_request for each in formats):
        return plan
    faster = replace(plan, requests_integers=True)
    if not any("integers" in node.attributes for node in lower(model, faster, options).graph.all_nodes()):
        return plan
    measured, floor = judge.measure(faster), FLOORS[options.precision]
    if all(each.integers_on_request for each in formats):
        is_slight = worst_error(measured.outputs) <= MOST_ERROR and measured.error <= floor
    else:
        is_slight = measured.error <= max(
            MOST_ERROR, min(_MOST_GROWTH * floats.error, options.floor or math.inf)
        )
    others = [each for each in measured.outputs if each.relative_error is None]
    is_seen = len(others) < len(measured.outputs) and all(each.agreement == 1 for each in others)
    is_close = is_slight and limits_of(options).excess(measured.outputs) <= 1
    return faster if is_seen and is_close else plan
