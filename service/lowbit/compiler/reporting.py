"""Puts what a compile found into its report."""

from lowbit.compiler.job import Job
from lowbit.compiler.lowering.operators import reason_to_decode
from lowbit.compiler.quantization.compression import SMALLEST_WEIGHT_VALUES, Stored
from lowbit.compiler.quantization.layers import Layer
from lowbit.compiler.verification.comparison import worst_error
from lowbit.report.data import LayerReport, Report

_ALARMING_ERROR = 0.5
_NOTABLE_BYTES = 1 << 16
_PLAIN_FORMATS = {"float32": "fp32", "float16": "fp16"}


def make_report(job: Job) -> Report:
    notes = list(job.notes)
    if job.options.compresses and not any(stored.format for stored in job.plan.values()):
        why = "no weight of this model qualifies" if job.layers else "the model has no weights"
        why = "no narrower format meets --max-error" if job.choices else why
        notes.append(f"Nothing was compressed: {why}.")
    if worst_error(job.measured) > _ALARMING_ERROR:
        notes.append(
            "An output is far from the source model's; try a wider precision, --keep or --max-error."
        )
    return Report(
        precision=job.options.precision,
        source_bytes=job.source_bytes,
        measured_on="nothing"
        if not job.measured
        else "made-up"
        if job.calibration is None
        else "calibration",
        samples=job.checking_samples,
        max_error=job.options.max_error,
        outputs=job.measured,
        layers=tuple(_layer(layer, job.plan[layer.name]) for layer in job.layers if _is_listed(job, layer)),
        passes=tuple(job.passes),
        notes=tuple(notes),
    )


def _is_listed(job: Job, layer: Layer) -> bool:
    """Biases, norms and shapes are not layers, unless they are large."""
    array = layer.array
    is_matrix = sum(size > 1 for size in array.shape) > 1 and array.size >= SMALLEST_WEIGHT_VALUES
    return bool(layer.uses) or layer.name in job.variables or is_matrix or array.nbytes >= _NOTABLE_BYTES


def _layer(layer: Layer, stored: Stored) -> LayerReport:
    reasons, format, plain = [stored.reason], stored.format, layer.array.dtype.name
    if format:
        why = next(filter(None, (reason_to_decode(layer, use, format) for use in layer.uses)), None)
        reasons.append(why and f"decoded to fp32 in memory, since {why}")
    return LayerReport(
        name=layer.name,
        operators=tuple(sorted({use.node.op_type for use in layer.uses})),
        shape=layer.array.shape,
        format=format.name if format else _PLAIN_FORMATS.get(plain, plain),
        source_bytes=layer.array.nbytes,
        stored_bytes=stored.data.size if format else layer.array.nbytes,
        relative_error=stored.relative_error,
        output_error=stored.output_error,
        reason="; ".join(filter(None, reasons)) or None,
    )
