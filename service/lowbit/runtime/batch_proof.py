"""Proves from a graph that requests joined along axis 0 get the answers that they would get alone."""

from collections.abc import Mapping, Sequence

import onnx

from lowbit.bundle.manifest import TensorSpec
from lowbit.runtime.analysis.facts import Place
from lowbit.runtime.analysis.rules import RULES, Rules
from lowbit.runtime.analysis.sizes import LENGTH
from lowbit.runtime.analysis.trace import trace


def reason_not_to_batch(model: onnx.ModelProto, inputs: Sequence[TensorSpec]) -> str | None:
    """None if the proof holds. The graph's other inputs are variables, which all requests share."""
    if not inputs:
        return "the model has no inputs"
    for spec in inputs:
        if not spec.shape or isinstance(spec.shape[0], int):
            return f"input {spec.name!r} has no free first axis"
    outputs = {value.name: 0 for value in model.graph.output}
    return reason_axis_mixes(model, {spec.name: 0 for spec in inputs}, outputs)


def reason_axis_mixes(
    model: onnx.ModelProto, inputs: Mapping[str, int], outputs: Mapping[str, int], rules: Rules = RULES
) -> str | None:
    """None if each position along these axes of the outputs depends only on the same one of the inputs."""
    try:
        facts = trace(model, inputs, rules=rules)
        found = {name: facts[name] for name in outputs}
    except (LookupError, TypeError, ValueError):
        return "the graph is not valid"
    for name, fact in found.items():
        if fact.mixed:
            return fact.mixed
        if fact.place != Place(outputs[name]) or not fact.shape or fact.shape[outputs[name]] != LENGTH:
            return f"output {name!r} does not have one row for each row of the inputs"
    return None
