"""Scores an existing bundle against its source model, on the user's samples."""

from dataclasses import dataclass
from pathlib import Path

from lowbit.bundle.reader import open_bundle
from lowbit.compiler.frontend.importers import read_source_of
from lowbit.compiler.frontend.model import prepare
from lowbit.compiler.frontend.roles import is_mask
from lowbit.compiler.frontend.source import SourceLike
from lowbit.compiler.samples.calibration_data import CalibrationData, read_samples
from lowbit.compiler.samples.padding import remove_padding
from lowbit.compiler.samples.reference import blaming_the_samples
from lowbit.compiler.samples.split import distinct
from lowbit.compiler.verification.comparison import compare, worst_error
from lowbit.compiler.verification.limits import Check, Limits
from lowbit.errors import InvalidInputError
from lowbit.report.data import OutputReport
from lowbit.runtime.quota import cpu_quota
from lowbit.runtime.session import Session
from lowbit.tasks.model import Task

_MOST_THREADS = 8


@dataclass(frozen=True)
class Evaluation:
    samples: int
    outputs: tuple[OutputReport, ...]
    checks: tuple[Check, ...]
    passed: bool
    """Every output could be compared, and every limit holds."""


def evaluate(path: Path, source: SourceLike, data: CalibrationData, limits: Limits) -> Evaluation:
    """Every distinct sample counts, so they should be others than the bundle was calibrated on."""
    bundle = open_bundle(path)
    model = prepare(read_source_of(bundle.manifest.task, source), {}, ())
    for role in ("inputs", "outputs"):
        ours, theirs = (sorted(spec.name for spec in getattr(x, role)) for x in (bundle.manifest, model))
        if ours != theirs:
            raise InvalidInputError(
                f"{path.name} has the {role} {ours}, not {theirs}; pass the bundle's own source."
            )
    reference, session = model.load(), Session(bundle, min(cpu_quota(), _MOST_THREADS))
    samples = read_samples(data, bundle.manifest.inputs, Task.of(bundle))
    samples, padding = remove_padding(reference, samples, list(filter(is_mask, samples[0])))
    samples = distinct(samples)
    with blaming_the_samples():
        if worst_error(compare([session.run(samples[0])], [session.run(samples[0])])):
            raise InvalidInputError(
                f"{path.name} draws random numbers, so runs cannot be compared; see the bundle's report."
            )
        outputs = compare(padding.answers(reference, samples), padding.answers(session.run, samples))
    limits.check_can_be_shown(outputs, len(samples), held_back=False)
    passed = limits.excess(outputs) <= 1 and not any(each.problem for each in outputs)
    return Evaluation(len(samples), outputs, tuple(limits.checks(outputs)), passed)
