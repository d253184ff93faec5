"""Puts fp16 weights on the faster integer kernels, if the model is seen to lose next to nothing by it."""

from dataclasses import replace

from lowbit.compiler.budget.verdict import judge
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.lowering import load_lowered, lower
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.samples.reference import Reference
from lowbit.compiler.verification.comparison import compare, worst_error
from lowbit.errors import InferenceError

MOST_ERROR = 0.005
"""The relative error that any output may have against the source model's."""


def request_integers(model: FloatModel, reference: Reference, plan: Plan, options: Options) -> Plan:
    """The plan with integers, or as it was if they cost too much or nothing could be measured."""
    formats = (stored.format for name, stored in plan.weights.items() if name not in model.variables)
    if options.exact or not any(each and each.integers_on_request for each in formats):
        return plan
    faster = replace(plan, requests_integers=True)
    lowered = lower(model, faster, options)
    if not any("integers" in node.attributes for node in lowered.graph.all_nodes()):
        return plan
    run = load_lowered(lowered, faster)
    try:
        outputs = compare(*reference.beside(run))
    except InferenceError:
        return plan
    floats = [each for each in outputs if each.relative_error is not None]
    others_agree = all(each.agreement == 1 for each in outputs if each not in floats)
    is_close = floats and others_agree and worst_error(outputs) <= MOST_ERROR
    if is_close and (options.max_error is None or judge(*reference.beside(run)).meets(options.max_error)):
        return faster
    return plan
