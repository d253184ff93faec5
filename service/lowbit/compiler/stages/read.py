"""Loads the source, and runs it as it is to learn the answers that the bundle should give."""

from collections.abc import Iterator
from contextlib import contextmanager

from lowbit.bundle.samples import make_inputs
from lowbit.compiler.interface import fix_input_shapes, lift_variables, tensor_specs
from lowbit.compiler.job import Job
from lowbit.compiler.passes import normal_form
from lowbit.compiler.probing import Tensors, find_samples, treats_rows_apart
from lowbit.compiler.serialize import engine_for
from lowbit.compiler.source import load_source
from lowbit.errors import InferenceError, InvalidInputError, LowbitError, ModelError

_MADE_UP_SAMPLES = 4


def load(job: Job) -> None:
    source = load_source(job.source)
    if source.path and job.output.exists() and job.output.samefile(source.path):
        raise InvalidInputError(f"{job.output} is the source model; write the bundle to another path.")
    job.model, job.source_bytes = source.model, source.size_bytes
    with _as_model_error():
        normal_form.run(job.model)
    fix_input_shapes(job.model, job.options.input_shapes)
    job.inputs = tensor_specs(job.model.graph.inputs, "input")
    job.outputs = tensor_specs(job.model.graph.outputs, "output")
    job.variables = lift_variables(job.model, job.options.variables)


def run_source(job: Job) -> None:
    with _as_model_error():
        engine = engine_for(job.model)

    def run(feeds: Tensors) -> Tensors:
        return engine.run(feeds | job.variables)

    try:
        job.samples = find_samples(run, job.inputs, job.model, {})
    except InferenceError as error:
        job.notes.append(
            "The bundle was not checked and will not be batched, because no made-up input would run;"
            f" pass --calibration or --input-shape. {error}"
        )
    else:
        job.batchable = treats_rows_apart(run, job.inputs, job.samples)
        for seed in range(_MADE_UP_SAMPLES):
            feeds = make_inputs(job.inputs, job.samples, seed)
            try:
                job.expected.append(run(feeds))
            except InferenceError:
                continue  # The first one ran, and will do.
            job.checking_feeds.append(feeds)
        job.checking_samples = len(job.checking_feeds)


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
