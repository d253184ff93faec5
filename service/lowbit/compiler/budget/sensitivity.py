"""Predicts what each way to store a layer adds to the model's error, from one run for each layer."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from lowbit.compiler import Progress, normal_form
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import Builder
from lowbit.compiler.lowering.operators import lower_layer
from lowbit.compiler.quantization.layers import find_layers
from lowbit.compiler.quantization.rounding import StoredWeight
from lowbit.compiler.samples.reference import Reference
from lowbit.compiler.serialize import load
from lowbit.compiler.verification.comparison import compare, worst_error
from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors

_RUINED = 10.0
"""The error that stands for a run that failed or gave NaN."""


def predict_squared_errors(
    model: FloatModel,
    reference: Reference,
    choices_by_layer: Mapping[str, Sequence[StoredWeight]],
    exact: bool,
    progress: Progress,
) -> list[list[float]]:
    """The squared error that each of each layer's choices adds to the model's outputs.

    The narrowest is measured, with every other weight as in the source. The wider ones are taken to do
    harm in proportion to the error of the layer's own output.
    """

    def answers(variant: ir.Model) -> list[Tensors]:
        return list(reference.padding.answers(load(variant, model.variables), reference.ranking))

    expected, predicted = answers(model.ir), []
    for index, (name, choices) in enumerate(choices_by_layer.items()):
        progress("Finding the layers that matter", index / len(choices_by_layer))
        try:
            error = worst_error(compare(expected, answers(_with_only(model, name, choices[0], exact))))
        except InferenceError:
            error = _RUINED
        predicted.append([(min(error, _RUINED) * share) ** 2 for share in _shares(choices)])
    return predicted


def _with_only(source: FloatModel, name: str, stored: StoredWeight, exact: bool) -> ir.Model:
    """The model with one layer compressed. Rounded activations would add noise, and fusions take long."""
    model = source.ir.clone()
    layer = next(each for each in find_layers(model, source.variables) if each.name == name)
    lower_layer(Builder(model), layer, stored, integers=not exact)
    normal_form.tidy(model)
    return model


def _shares(choices: Sequence[StoredWeight]) -> list[float]:
    errors = [
        (each.output_error or 0.0) if choices[0].output_error else each.relative_error for each in choices
    ]
    # A weight that is stored exactly can still do harm, through the integer kernels.
    return [1.0, *(min(1.0, error / errors[0]) if errors[0] else 0.0 for error in errors[1:])]
