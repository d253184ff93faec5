"""How a report's figures are put into words, the same on a terminal and on a page."""

from collections.abc import Sequence

from lowbit.bundle.manifest import Manifest
from lowbit.bundle.reader import Bundle
from lowbit.bundle.signature import describe_shape
from lowbit.bundle.task import TaskKind
from lowbit.report.data import LayerReport, OutputReport, Report

EXCEPTIONS_HEADING = "Layers stored differently"
OUTPUT_HEADINGS = ("Output", "Relative error", "Cosine", "Largest difference", "Agreement")
LAYER_HEADINGS = ("Layer", "Read by", "Shape", "Format", "Size", "Weight error", "Output error")
TENSOR_HEADINGS = ("Tensor", "Name", "Type", "Shape")


def figure(value: float | None, style: str = ".3g") -> str:
    return "-" if value is None else format(value, style)


def percent(fraction: float | None) -> str:
    return figure(fraction, ".1%")


def describe_task(task: TaskKind | None, outputs: Sequence[OutputReport]) -> str:
    """The figure that matters to those who embed, rerank or classify. Empty if there is none."""
    if not (task and outputs):
        return ""
    cosine, agreement = outputs[0].cosine, outputs[0].agreement
    if task == "embed":
        return "" if cosine is None else f"The vectors have a mean cosine of {cosine:.6f} to the source's."
    subject = "Two documents keep their order" if task == "rerank" else "The top label is the source's"
    if task == "classify" and cosine is None:  # It has a single score.
        subject = "Two inputs' scores keep their order"
    return "" if agreement is None else f"{subject} {percent(agreement)} of the time."


def describe_evidence(report: Report) -> str:
    return f"{describe_task(report.task, report.outputs)} {_describe_samples(report)}".lstrip()


def _describe_samples(report: Report) -> str:
    if report.measured_on == "nothing":
        return "The error was not measured."
    limits = {
        "The largest relative error allowed by default (the floor) was {:g}.": report.floor,
        "The largest relative error allowed was {:g}.": report.max_error,
        "The least agreement allowed was {:g}.": report.min_agreement,
        "The least cosine allowed was {:g}.": report.min_cosine,
    }
    stated = [sentence.format(value) for sentence, value in limits.items() if value is not None]
    if report.measured_on == "calibration":
        measured = f"Measured against the source model on {report.samples} held-back calibration samples."
        return " ".join([measured, *stated])
    kind = f" ({printable(report.sampled)})" if report.sampled else ""
    return " ".join(
        [
            f"Measured against the source model on {report.samples} SYNTHETIC inputs{kind}.",
            *["The rounding was fitted to other such inputs."] * report.calibrated,
            *stated,
            "Pass --calibration, or run lowbit eval, for figures on your own data.",
        ]
    )


def describe_bundle(bundle: Bundle) -> str:
    batching = "Requests can be batched" if bundle.manifest.batchable else "Requests are run one at a time"
    return printable(f"{batching}. Written by {bundle.manifest.producer}; digest {bundle.digest[:16]}.")


def output_cells(output: OutputReport) -> tuple[str, ...]:
    error = " ".join(filter(None, [figure(output.relative_error), output.taken]))
    agreement = percent(output.agreement)
    if output.least_agreement is not None:
        agreement += f" of {output.compared} (95% sure of at least {percent(output.least_agreement)})"
    return (
        output.name,
        f"not measured: {output.not_measured}" if output.not_measured else output.problem or error,
        figure(output.cosine, ".6f"),
        figure(output.largest_error),
        agreement,
    )


def layer_cells(layer: LayerReport) -> tuple[str, ...]:
    return (
        layer.name,
        ", ".join(layer.operators),
        str(list(layer.shape)),
        layer.format,
        readable_bytes(layer.stored_bytes),
        figure(layer.relative_error),
        figure(layer.output_error),
    )


def tensor_rows(manifest: Manifest) -> list[tuple[str, ...]]:
    return [
        *(("input", spec.name, spec.dtype, describe_shape(spec)) for spec in manifest.inputs),
        *(("output", spec.name, spec.dtype, describe_shape(spec)) for spec in manifest.outputs),
        *((f"{v.placement} variable", v.name, v.format, str(list(v.shape))) for v in manifest.variables),
    ]


def readable_bytes(size_bytes: int) -> str:
    for unit, step in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size_bytes >= step:
            return f"{size_bytes / step:,.1f} {unit}"
    return f"{size_bytes} bytes"


def printable(text: str) -> str:
    """Spells out control characters, which a model's names may hold."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
