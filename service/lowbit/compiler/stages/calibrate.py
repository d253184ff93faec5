"""Compresses the weights with what the calibration samples show."""

from collections.abc import Sequence

from lowbit.compiler.job import Job
from lowbit.compiler.quantization.calibration.activation_scales import choose_activation_scales
from lowbit.compiler.quantization.calibration.compensation import Factor
from lowbit.compiler.quantization.calibration.fitting import factors_for, fit, with_output_error
from lowbit.compiler.quantization.calibration.statistics import gather
from lowbit.compiler.quantization.compression import Stored, store_by_default, useful_precisions
from lowbit.compiler.quantization.layers import Layer
from lowbit.errors import InferenceError, InvalidInputError


def calibrate(job: Job, layers: Sequence[Layer]) -> None:
    """Plans ``layers``, and for a budget also prepares each of them at every wider precision."""
    try:
        if job.options.round_activations:
            job.activation_scales = choose_activation_scales(job)
        _fit_layers(job, layers)
    except InferenceError as error:
        raise InvalidInputError(f"A calibration sample does not suit the model. {error}") from error


def _fit_layers(job: Job, layers: Sequence[Layer]) -> None:
    total_bytes, done_bytes, unseen = sum(layer.array.nbytes for layer in layers), 0, []
    compensates = any(each.uses_gptq for each in job.options.formats(job.options.precision))
    for statistics, sharing in gather(job, layers, with_hessians=compensates):
        factors = factors_for(sharing, statistics)
        for layer in sharing:
            job.progress("Compressing weights", done_bytes / total_bytes)
            done_bytes += layer.array.nbytes
            choices = [with_output_error(layer, each, statistics) for each in _choices(job, layer, factors)]
            job.plan[layer.name] = choices[0]
            if job.options.max_error is not None and choices[0].format:
                job.choices[layer.name] = [*choices, Stored()]
            if compensates and not factors and any(use.kind != "lookup" for use in layer.uses):
                unseen.append(layer.name)
    if unseen:
        job.notes.append(
            f"{len(unseen)} of the weights, such as {unseen[0]!r}, were rounded without compensation: their"
            " inputs are inside an If or Loop, or were all zero or not finite on the calibration samples."
        )


def _choices(job: Job, layer: Layer, factors: Sequence[Factor]) -> list[Stored]:
    """Narrowest first."""
    options = job.options
    if options.max_error is None:
        return [store_by_default(layer, options, lambda precision: fit(layer, options, precision, factors))]
    choices = [fit(layer, options, options.precision, factors)]
    for precision in useful_precisions(layer, options)[1:]:
        wider = fit(layer, options, precision, factors)
        if wider.format and choices[-1].format and wider.data.size > choices[-1].data.size:
            choices.append(wider)
    return choices
