"""Runs the source model as it is, to learn the answers that the bundle should give."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from lowbit.bundle.manifest import SampleSpec
from lowbit.bundle.samples import make_inputs
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.frontend.roles import is_mask
from lowbit.compiler.samples.calibration_data import CalibrationData, read_samples
from lowbit.compiler.samples.padding import Padding, remove_padding
from lowbit.compiler.samples.split import MOST_SAMPLES, batched, split_samples
from lowbit.compiler.samples.synthetic import find_recipes
from lowbit.compiler.serialize import Run
from lowbit.compiler.verification.batching import rows_are_independent
from lowbit.compiler.verification.probes import Probe, make_probes
from lowbit.errors import InferenceError, InvalidInputError
from lowbit.runtime.batching import Tensors

_SYNTHETIC_SAMPLES = 4
_MOST_EXPECTED_BYTES = 1 << 29


@dataclass(frozen=True)
class Reference:
    checking: Sequence[Tensors] = ()
    """The feeds on which errors are measured. Nothing is fitted to them."""
    expected: Sequence[Tensors] = ()
    """The source model's answers to those."""
    recipes: dict[str, SampleSpec] = field(default_factory=dict)
    batchable: bool = False
    notes: Sequence[str] = ()
    fitting: Sequence[Tensors] = ()
    """Empty without calibration data, as is ``ranking``; ``Split`` describes both."""
    ranking: Sequence[Tensors] = ()
    padding: Padding = field(default_factory=Padding)
    probes: Sequence[Probe] = ()
    """Further answers, at several input sizes, against which rewrites are checked."""


def run_source(
    model: FloatModel, calibration: CalibrationData | None, has_budget: bool, wanted: int = 0
) -> Reference:
    """``has_budget`` and ``wanted`` are as in ``split_samples``."""
    run = model.load()
    if calibration is None:
        reference = _on_synthetic_inputs(model, run)
    else:
        reference = _on_calibration_data(model, run, calibration, has_budget, wanted)
    probes = make_probes(run, model, reference.recipes)
    if reference.fitting:
        probes.append(Probe(reference.checking[0], reference.expected[0]))
    return replace(reference, probes=probes)


def _on_synthetic_inputs(model: FloatModel, run: Run) -> Reference:
    try:
        recipes = find_recipes(run, model, {})
    except InferenceError as error:
        note = (
            "The bundle was not checked and will not be batched, because no synthetic input would run;"
            f" pass --calibration or --input-shape. {error}"
        )
        return Reference(notes=[note])
    batchable, checking, expected = rows_are_independent(run, model.inputs, recipes), [], []
    for seed in range(_SYNTHETIC_SAMPLES):
        feeds = make_inputs(model.inputs, recipes, seed)
        with suppress(InferenceError):  # The first one ran, and will do.
            expected.append(run(feeds))
            checking.append(feeds)
    return Reference(checking, expected, recipes, batchable)


def _on_calibration_data(
    model: FloatModel, run: Run, data: CalibrationData, has_budget: bool, wanted: int
) -> Reference:
    samples, notes = read_samples(data, model.inputs, model.task), []
    if len(samples) > (most := MOST_SAMPLES + wanted):
        notes.append(f"Calibration used at most {most} of the {len(samples)} samples, at random.")
    masks = [spec.name for spec in model.inputs if is_mask(spec.name)]
    samples, padding = remove_padding(run, samples, masks)
    split, expected, expected_bytes = split_samples(samples, has_budget, wanted), [], 0
    for feeds in split.checking:
        with blaming_the_samples():
            expected.append(run(feeds))
        expected_bytes += sum(output.nbytes for output in expected[-1].values())
        if expected_bytes > _MOST_EXPECTED_BYTES:
            break
    by_size = sorted(split.fitting, key=lambda sample: sum(x.size for x in sample.values()))
    try:
        recipes = find_recipes(run, model, {name: x.shape for name, x in by_size[len(by_size) // 2].items()})
    except InferenceError as error:
        recipes = {}
        notes.append(f"The bundle will not be batched, because no synthetic input would run. {error}")
    batchable = rows_are_independent(run, model.inputs, recipes)
    fitting, ranking = (batched(each) if batchable else each for each in (split.fitting, split.ranking))
    checking = split.checking[: len(expected)]
    return Reference(checking, expected, recipes, batchable, notes, fitting, ranking, padding)


@contextmanager
def blaming_the_samples() -> Iterator[None]:
    """Reports a failed run of the uncompressed model as a fault in the calibration data."""
    try:
        yield
    except InferenceError as error:
        raise InvalidInputError(f"A calibration sample does not suit the model. {error}") from error
