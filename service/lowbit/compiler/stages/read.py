"""Loads the source, and runs it as it is to learn the answers that the bundle should give."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lowbit.bundle.files import check_replaceable, user_path
from lowbit.bundle.samples import make_inputs
from lowbit.compiler.frontend.interface import fix_input_shapes, lift_variables, tensor_specs
from lowbit.compiler.frontend.roles import is_mask
from lowbit.compiler.frontend.source import load_source
from lowbit.compiler.frontend.stated_sizes import forget_doubtful_sizes
from lowbit.compiler.job import Job
from lowbit.compiler.passes import normal_form
from lowbit.compiler.quantization.calibration.data import read_samples
from lowbit.compiler.quantization.calibration.padding import remove_padding
from lowbit.compiler.quantization.calibration.split import MOST_SAMPLES, batched, split_samples
from lowbit.compiler.serialize import engine_for
from lowbit.compiler.verification.probing import Run, Tensors, find_samples, treats_rows_apart
from lowbit.errors import InferenceError, InvalidInputError, LowbitError, ModelError

_MADE_UP_SAMPLES = 4
_MOST_EXPECTED_BYTES = 1 << 29


def load(job: Job) -> None:
    source = load_source(job.source)
    inputs = dict.fromkeys(source.paths, "the source model")
    if isinstance(job.calibration, str | os.PathLike):
        inputs[user_path(job.calibration)] = "the calibration data"
    check_replaceable(job.output, inputs)
    job.model, job.source_bytes = source.model, source.size_bytes
    with _as_model_error():
        normal_form.run(job.model)
    fix_input_shapes(job.model, job.options.input_shapes)
    job.inputs = tensor_specs(job.model.graph.inputs, "input")
    job.outputs = tensor_specs(job.model.graph.outputs, "output")
    forget_doubtful_sizes(job.model)
    job.variables = lift_variables(job.model, job.options.variables)


def run_source(job: Job) -> None:
    with _as_model_error():
        engine = engine_for(job.model)

    def run(feeds: Tensors) -> Tensors:
        return engine.run(feeds | job.variables)

    if job.calibration is None:
        _use_made_up_samples(job, run)
    else:
        _use_calibration_samples(job, run)
    job.checking_samples = len(job.checking_feeds)


def _use_made_up_samples(job: Job, run: Run) -> None:
    try:
        _probe(job, run, {})
    except InferenceError as error:
        job.notes.append(
            "The bundle was not checked and will not be batched, because no made-up input would run;"
            f" pass --calibration or --input-shape. {error}"
        )
        return
    for seed in range(_MADE_UP_SAMPLES):
        feeds = make_inputs(job.inputs, job.samples, seed)
        try:
            job.expected.append(run(feeds))
        except InferenceError:
            continue  # The first one ran, and will do.
        job.checking_feeds.append(feeds)


def _use_calibration_samples(job: Job, run: Run) -> None:
    samples = read_samples(job.calibration, job.inputs)
    if len(samples) > MOST_SAMPLES:
        job.notes.append(f"Calibration used at most {MOST_SAMPLES} of the {len(samples)} samples, at random.")
    masks = [value.name for value in job.model.graph.inputs if value.name in samples[0] and is_mask(value)]
    samples, job.padding = remove_padding(run, samples, masks)
    split, expected_bytes = split_samples(samples, has_budget=job.options.max_error is not None), 0
    for feeds in split.checking:
        try:
            job.expected.append(run(feeds))
        except InferenceError as error:
            raise InvalidInputError(f"A calibration sample does not suit the model. {error}") from error
        job.checking_feeds.append(feeds)
        expected_bytes += sum(output.nbytes for output in job.expected[-1].values())
        if expected_bytes > _MOST_EXPECTED_BYTES:
            break
    by_size = sorted(split.fitting, key=lambda sample: sum(x.size for x in sample.values()))
    try:
        _probe(job, run, {name: x.shape for name, x in by_size[len(by_size) // 2].items()})
    except InferenceError as error:
        job.notes.append(f"The bundle will not be batched, because no made-up input would run. {error}")
    join = batched if job.batchable else list
    job.fitting_feeds, job.ranking_feeds = join(split.fitting), join(split.ranking)


def _probe(job: Job, run: Run, known_shapes: Mapping[str, tuple[int, ...]]) -> None:
    job.samples = find_samples(run, job.inputs, job.model, known_shapes)
    job.batchable = treats_rows_apart(run, job.inputs, job.samples)


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except LowbitError:
        raise
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"The model is not valid ONNX ({error.__cause__ or error}); export it again."
        ) from error
