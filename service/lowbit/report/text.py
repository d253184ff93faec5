"""How a report's figures are put into words, the same on a terminal and on a page."""

from lowbit.bundle.manifest import Manifest
from lowbit.bundle.reader import Bundle
from lowbit.bundle.signature import describe_shape
from lowbit.report.data import LayerReport, OutputReport, Report

OUTPUT_HEADINGS = ("Output", "Relative error", "Cosine", "Largest error", "Agreement")
LAYER_HEADINGS = ("Layer", "Read by", "Shape", "Format", "Size", "Weight error", "Output error")
TENSOR_HEADINGS = ("Tensor", "Name", "Type", "Shape")


def figure(value: float | None, style: str = ".3g") -> str:
    return "-" if value is None else format(value, style)


def percent(fraction: float | None) -> str:
    return figure(fraction, ".1%")


def describe_evidence(report: Report) -> str:
    if report.measured_on == "nothing":
        return "The error was not measured."
    if report.measured_on == "made-up":
        return (
            f"Measured against the source model on {report.samples} MADE-UP inputs. Real data may fare"
            " differently: pass --calibration for figures that you can rely on."
        )
    budget = "" if report.max_error is None else f" The budget was {report.max_error:g}."
    return f"Measured against the source model on {report.samples} held-back calibration samples.{budget}"


def describe_bundle(bundle: Bundle) -> str:
    batching = "Requests can be batched" if bundle.manifest.batchable else "Requests are run one at a time"
    return printable(f"{batching}. Written by {bundle.manifest.producer}; digest {bundle.digest[:16]}.")


def output_cells(output: OutputReport) -> tuple[str, ...]:
    return (
        output.name,
        output.problem or figure(output.relative_error),
        figure(output.cosine, ".6f"),
        figure(output.largest_error),
        percent(output.agreement),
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
