"""What compiling a model cost in accuracy and saved in bytes."""

from typing import Literal

import msgspec

from lowbit.bundle.manifest import REPORT_MEMBER, Size
from lowbit.bundle.reader import Bundle
from lowbit.bundle.task import TaskKind
from lowbit.errors import BundleError


class OutputReport(msgspec.Struct, frozen=True):
    """One output's error against the source model's. A figure is None where it does not apply."""

    name: str
    relative_error: float | None = None
    """The L2 norm of the difference over that of the source's output, across all samples.

    It is ``whole_error``, unless that would hide a larger error; ``taken`` then says how it was taken.
    """
    cosine: float | None = None
    """The cosine similarity, averaged over the vectors along the last axis."""
    largest_error: float | None = None
    agreement: float | None = None
    """How often the top class is the same, two single scores are in the same order, or integers are equal."""
    problem: str | None = None
    """Why the outputs could not be compared."""
    not_measured: str | None = None
    """Why the samples show nothing about this output."""
    whole_error: float | None = None
    """The relative error of all values together."""
    taken: str | None = None
    compared: int = 0
    """The number of choices or scores behind ``agreement``."""
    greatest_relative_error: float | None = None
    """This and the next two are confidence bounds, for other inputs like the samples."""
    least_cosine: float | None = None
    least_agreement: float | None = None


class LayerReport(msgspec.Struct, frozen=True):
    name: str
    """The weight's name or, where an exporter merely numbered it, its node's."""
    operators: tuple[str, ...]
    shape: tuple[int, ...]
    format: str
    source_bytes: Size
    stored_bytes: Size
    relative_error: float = 0.0
    """The relative error of the weight's own values."""
    output_error: float | None = None
    """The relative error of the layer's own output on the calibration samples."""
    reason: str | None = None
    """Why it is not compressed, is stored wider than asked, or is decoded at load."""
    weight: str | None = None
    """The weight's own name."""


class Report(msgspec.Struct, frozen=True, kw_only=True):
    precision: str
    """The one that was asked for."""
    stored_as: str | None = None
    """The precisions that the layers have, such as ``int4+int8``."""
    task: TaskKind | None = None
    """For a text or image model, whose one output is then the final vector or the logits."""
    source_bytes: Size
    bundle_bytes: int = 0
    """The file's size. The copy inside the file cannot know it, so reading fills it in."""
    measured_on: Literal["calibration", "made-up", "nothing"]
    samples: int
    sampled: str | None = None
    """What the synthetic inputs were like."""
    calibrated: bool = False
    """Whether rounding was fitted to samples, which are never those that it was measured on."""
    floor: float | None = None
    """The relative error to which layers were widened, where no budget was given."""
    max_error: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None
    fp16_as_integers: bool = False
    """Whether fp16 weights are multiplied as 13-bit integers. The errors below include that."""
    outputs: tuple[OutputReport, ...]
    layers: tuple[LayerReport, ...]
    passes: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def label(self) -> str:
        return self.stored_as or self.precision


def read_report(bundle: Bundle) -> Report:
    try:
        report = msgspec.json.decode(bundle.member(REPORT_MEMBER), type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(f"{bundle.path.name} has a damaged report ({error}); compile it again.") from error
    return msgspec.structs.replace(report, bundle_bytes=bundle.size_bytes)
