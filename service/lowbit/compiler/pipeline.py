"""The compiler, as a list of stages."""

import os
from collections.abc import Callable, Iterator

from lowbit.bundle.reader import open_bundle
from lowbit.compiler.job import Job
from lowbit.compiler.passes import chosen_passes
from lowbit.compiler.stages import budget, finish, optimize, quantize, read
from lowbit.errors import InvalidInputError
from lowbit.report.data import Report, read_report


def _stages(job: Job) -> Iterator[tuple[str, Callable[[Job], None]]]:
    yield "Reading the model", read.load
    yield "Running the source model", read.run_source
    yield "Optimising the graph", optimize.optimize
    yield "Compressing weights", quantize.quantize
    if job.options.max_error is not None:
        yield "Meeting the error budget", budget.meet_budget
    yield "Measuring the error", finish.verify
    yield "Writing the bundle", finish.write


def run_job(job: Job) -> Report:
    chosen_passes(job.options)
    if job.options.max_error is not None and job.calibration is None:
        raise InvalidInputError(
            "max_error needs calibration data, on which to measure the error; pass --calibration DATA.npz."
        )
    _check_output(job)
    for title, stage in _stages(job):
        job.progress(title, 0.0)
        stage(job)
    return read_report(open_bundle(job.output, verify=False))


def _check_output(job: Job) -> None:
    """Before minutes of work, not after."""
    if job.output.is_dir():
        raise InvalidInputError(f"{job.output} is a folder; name the bundle's file, such as model.lowbit.")
    try:
        job.output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInputError(f"Cannot make the folder {job.output.parent}: {error.strerror}.") from error
    if not os.access(job.output.parent, os.W_OK):
        raise InvalidInputError(f"The folder {job.output.parent} is not writable; choose another.")
