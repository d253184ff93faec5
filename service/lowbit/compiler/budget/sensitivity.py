"""Predicts what each way to store a layer adds to the model's error, from about one run for each layer."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count

import numpy as np
import onnx_ir as ir

from lowbit.compiler import Progress, normal_form
from lowbit.compiler.budget.judge import Judge, largest_error
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import Builder
from lowbit.compiler.lowering.operators import lower_layer
from lowbit.compiler.quantization.layers import find_layers
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.quantization.rounding import StoredWeight
from lowbit.compiler.quantization.taps import can_watch, watch
from lowbit.compiler.samples.trials import answer
from lowbit.compiler.serialize import load
from lowbit.errors import InferenceError

_RUINED = 10.0
"""The error that stands for a run that failed or gave NaN."""
_DOMINANT = 0.1
"""A layer with this share of the squared error has its wider choices measured too."""


def predict_squared_errors(judge: Judge, plan: Plan, most_runs: int, progress: Progress) -> list[list[float]]:
    """The squared error that each of each layer's choices adds to the model's outputs.

    The narrowest is measured, with every other weight as in the source. The wider ones are taken to do harm
    in proportion to their rounding error.
    """
    model, trials = judge.judged, judge.trials
    ranking = answer(load(model.ir, model.variables), trials.ranking(), trials.padding)

    runs = count()

    def measured(weights: Mapping[str, StoredWeight]) -> float:
        progress("Finding the layers that matter", min(1, next(runs) / min(most_runs, len(plan.choices))))
        try:
            run = load(_with_only(model, weights, judge.options.exact), model.variables)
            return min(largest_error(trials.compare(ranking, run)), _RUINED)
        except InferenceError:
            return _RUINED

    located = _locate(
        list(plan.choices), lambda names: measured({x: plan.weights[x] for x in names}), most_runs
    )
    errors = {name: [located[name]] for name in plan.choices}
    dominant = _DOMINANT * sum(each[0] ** 2 for each in errors.values())
    for layer in (each for each in plan.layers if each.name in errors):
        found, choices = errors[layer.name], plan.choices[layer.name]
        rounding = [each.rounding_error(layer) for each in choices]
        for choice, before, after in zip(choices[1:], rounding, rounding[1:], strict=False):
            # Rounded activations may do the harm, and a wider weight may round them just the same.
            if choice.format and found[-1] ** 2 > dominant:
                found.append(measured({layer.name: choice.stored()}))
            else:
                found.append(found[-1] * min(1.0, after / before) if before else 0.0)
    return [np.square(each).tolist() for each in errors.values()]


def _locate(names: list[str], measure: Callable[[Sequence[str]], float], most_runs: int) -> dict[str, float]:
    """Each layer's error. If runs are too few, neighbours go together and the worst group is halved."""
    parts = len(names) if len(names) <= most_runs else most_runs // 3
    groups = [tuple(each.tolist()) for each in np.array_split(np.array(names, object), parts)]
    errors = {group: measure(group) for group in groups}
    for _ in range((most_runs - parts) // 2):
        if not (worst := max((each for each in errors if len(each) > 1), key=errors.__getitem__, default=())):
            break
        del errors[worst]
        errors |= {half: measure(half) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])}
    return {name: error / len(group) ** 0.5 for group, error in errors.items() for name in group}


def _with_only(source: FloatModel, weights: Mapping[str, StoredWeight], exact: bool) -> ir.Model:
    """The model with these layers compressed. Rounded activations would add noise, and fusions take long."""
    model = source.ir.clone()
    builder = Builder(model)
    for layer in find_layers(model, source.variables):
        if (stored := weights.get(layer.name)) and stored.format:
            lower_layer(builder, layer, stored, integers=not (exact or stored.format.integers_on_request))
    normal_form.tidy(model)
    return model


def multiplications(judge: Judge, plan: Plan) -> list[int]:
    """How many each layer with choices makes on the ranking samples, going by one checking sample."""
    layers, feeds = {each.name: each for each in plan.layers}, judge.trials.checking.feeds[:1]
    results = {
        name: [
            use.node.outputs[0].name or ""
            for use in layers[name].uses
            if use.kind != "lookup" and can_watch(judge.model.ir, use.node.outputs[0])
        ]
        for name in plan.choices
    }
    watched = [each for names in results.values() for each in names]
    ranked, checked = (
        sum(x.size for y in each for x in y.values()) for each in (judge.trials.ranking(), feeds)
    )
    seen = next(watch(judge.model, watched, feeds)) if watched else {}
    return [
        layers[name].depth * sum(seen[x].size for x in names) * max(1, ranked) // max(1, checked)
        for name, names in results.items()
    ]
