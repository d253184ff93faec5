"""Puts fp16 weights on the faster integer kernels, if the model is seen to lose next to nothing by it."""

from dataclasses import replace

from lowbit.compiler.budget.judge import Judge, Measured
from lowbit.compiler.budget.limits import limits_of
from lowbit.compiler.lowering import lower
from lowbit.compiler.quantization.plan import Plan

MOST_ERROR = 0.005
"""The relative error that any output may have against the source model's."""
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
    measured, allowed = judge.measure(faster), MOST_ERROR
    if not all(each.integers_on_request for each in formats):
        allowed = max(allowed, min(_MOST_GROWTH * floats.error, options.floor or float("inf")))
    others = [each for each in measured.outputs if each.relative_error is None]
    is_seen = len(others) < len(measured.outputs) and all(each.agreement == 1 for each in others)
    is_close = measured.error <= allowed and limits_of(options).excess(measured.outputs) <= 1
    return faster if is_seen and is_close else plan
