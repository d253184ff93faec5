"""What compiling a model cost in accuracy and saved in bytes."""

from typing import Literal

import msgspec

from lowbit.bundle.manifest import REPORT_MEMBER, Size
from lowbit.bundle.reader import Bundle
from lowbit.errors import BundleError


class OutputReport(msgspec.Struct, frozen=True):
    """One output's error against the source model's. A figure is None where it does not apply."""

    name: str
    relative_error: float | None = None
    """The L2 norm of the difference over that of the source's output, across all samples."""
    cosine: float | None = None
    """The cosine similarity, averaged over the vectors along the last axis."""
    largest_error: float | None = None
    agreement: float | None = None
    """For scores, how often the top class is the same. For other types, how often values are equal."""
    problem: str | None = None
    """Why the outputs could not be compared."""


class LayerReport(msgspec.Struct, frozen=True):
    name: str
    """The weight's name."""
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
    """Why it was left alone, stored wider than asked, or is decoded at load."""


class Report(msgspec.Struct, frozen=True, kw_only=True):
    precision: str
    source_bytes: Size
    bundle_bytes: int = 0
    """The file's size. The copy inside the file cannot know it, so reading fills it in."""
    measured_on: Literal["calibration", "made-up", "nothing"]
    samples: int
    max_error: float | None = None
    fp16_as_integers: bool = False
    """Whether fp16 weights are multiplied as 13-bit integers. The errors below include that."""
    outputs: tuple[OutputReport, ...]
    layers: tuple[LayerReport, ...]
    passes: tuple[str, ...]
    notes: tuple[str, ...]


def read_report(bundle: Bundle) -> Report:
    try:
        report = msgspec.json.decode(bundle.member(REPORT_MEMBER), type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(f"{bundle.path.name} has a damaged report ({error}); compile it again.") from error
    return msgspec.structs.replace(report, bundle_bytes=bundle.size_bytes)
