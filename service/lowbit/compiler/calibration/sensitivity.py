"""Predicts what each way to store a layer adds to the model's error, from one run for each layer."""

from collections.abc import Sequence
from dataclasses import replace

from lowbit.compiler.comparison import compare, worst_error
from lowbit.compiler.compression import Stored
from lowbit.compiler.job import Job
from lowbit.compiler.lowering import lower
from lowbit.compiler.probing import Tensors
from lowbit.errors import InferenceError

_RUINED = 10.0
"""The error that stands for a run that failed or gave NaN."""


def predict_squared_errors(job: Job) -> list[list[float]]:
    """For each layer in ``job.choices``, and each of its choices.

    The narrowest is measured, with every other weight as in the source. The wider ones are taken to do
    harm in proportion to the error of the layer's own output.
    """
    untouched = {**job.plan, **dict.fromkeys(job.choices, Stored())}
    expected, predicted = _answers(job, untouched), []
    for index, (name, choices) in enumerate(job.choices.items()):
        job.progress("Finding the layers that matter", index / len(job.choices))
        try:
            error = min(
                _RUINED, worst_error(compare(expected, _answers(job, {**untouched, name: choices[0]})))
            )
        except InferenceError:
            error = _RUINED
        predicted.append([(error * share) ** 2 for share in _shares(choices)])
    return predicted


def _answers(job: Job, plan: dict[str, Stored]) -> list[Tensors]:
    # Rounded activations would add noise of their own to every run.
    model = lower(job.model, job.variables, plan, replace(job.options, round_activations=False), {})
    answers = job.answers(model, job.ranking_feeds, plan)
    return list(map(job.padding.real_outputs, job.ranking_feeds, answers))


def _shares(choices: Sequence[Stored]) -> list[float]:
    errors = [
        (each.output_error or 0.0) if choices[0].output_error else each.relative_error for each in choices
    ]
    # A weight that is stored exactly can still do harm, through the integer kernels.
    return [1.0, *(min(1.0, error / errors[0]) if errors[0] else 0.0 for error in errors[1:])]
