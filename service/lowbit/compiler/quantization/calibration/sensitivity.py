"""Predicts what each way to store a layer adds to the model's error, from one run for each layer."""

from collections.abc import Sequence

import onnx_ir as ir

from lowbit.compiler.graph import Builder
from lowbit.compiler.job import Job
from lowbit.compiler.lowering.operators import lower_layer
from lowbit.compiler.passes import normal_form
from lowbit.compiler.quantization.compression import Stored
from lowbit.compiler.quantization.layers import find_layers
from lowbit.compiler.verification.comparison import compare, worst_error
from lowbit.compiler.verification.probing import Tensors
from lowbit.errors import InferenceError

_RUINED = 10.0
"""The error that stands for a run that failed or gave NaN."""


def predict_squared_errors(job: Job) -> list[list[float]]:
    """For each layer in ``job.choices``, and each of its choices.

    The narrowest is measured, with every other weight as in the source. The wider ones are taken to do
    harm in proportion to the error of the layer's own output.
    """
    expected, predicted = _answers(job, job.model), []
    for index, (name, choices) in enumerate(job.choices.items()):
        job.progress("Finding the layers that matter", index / len(job.choices))
        try:
            error = worst_error(compare(expected, _answers(job, _with_only(job, name, choices[0]))))
        except InferenceError:
            error = _RUINED
        predicted.append([(min(error, _RUINED) * share) ** 2 for share in _shares(choices)])
    return predicted


def _with_only(job: Job, name: str, stored: Stored) -> ir.Model:
    """Without rounded activations, whose noise would be in every run, or fusions, which take long."""
    model = job.model.clone()
    layer = next(each for each in find_layers(model, job.variables) if each.name == name)
    lower_layer(Builder(model), layer, stored, job.options.exact)
    normal_form.tidy(model)
    return model


def _answers(job: Job, model: ir.Model) -> list[Tensors]:
    return list(map(job.padding.real_outputs, job.ranking_feeds, job.answers(model, job.ranking_feeds)))


def _shares(choices: Sequence[Stored]) -> list[float]:
    errors = [
        (each.output_error or 0.0) if choices[0].output_error else each.relative_error for each in choices
    ]
    # A weight that is stored exactly can still do harm, through the integer kernels.
    return [1.0, *(min(1.0, error / errors[0]) if errors[0] else 0.0 for error in errors[1:])]
