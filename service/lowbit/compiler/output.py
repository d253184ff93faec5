"""The last stage: measures the graph that will be served, and writes it as a bundle with its report."""

import importlib.metadata
from dataclasses import replace
from pathlib import Path

import msgspec

from lowbit.bundle.manifest import GRAPH_MEMBER, REPORT_MEMBER, WEIGHTS_MEMBER, Manifest
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.variables import as_feed
from lowbit.bundle.writer import write_bundle
from lowbit.compiler import Progress
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.lowering.operators import reason_to_decode
from lowbit.compiler.lowering.verified import lower_verified
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.layers import Layer
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.quantization.rounding import SMALLEST_WEIGHT_VALUES, StoredWeight
from lowbit.compiler.samples.reference import Reference
from lowbit.compiler.samples.trials import Trials
from lowbit.compiler.serialize import join_weights, split_weights
from lowbit.compiler.verification.comparison import worst_error
from lowbit.compiler.verification.packing import find_token_axes
from lowbit.errors import InferenceError, InvalidInputError, ModelError
from lowbit.report.data import LayerReport, OutputReport, Report, read_report
from lowbit.runtime.batch_proof import reason_not_to_batch

_ALARMING_ERROR = 0.5
_NOTABLE_BYTES = 1 << 16
_PLAIN_FORMATS = {"float32": "fp32", "float16": "fp16"}


def measure_and_write(
    output: Path,
    model: FloatModel,
    reference: Reference,
    trials: Trials,
    plan: Plan,
    options: Options,
    progress: Progress,
) -> Report:
    progress("Measuring the error", 0.0)
    lowered, notes = lower_verified(model, plan, options, reference.probes)
    model = replace(model, notes=(*model.notes, *notes))
    try:
        measured = trials.measure(lowered.run)
    except InferenceError as error:
        raise ModelError(
            f"The compressed model fails on an input that the source accepts; name the failing node in"
            f" --keep. {error}"
        ) from error
    progress("Writing the bundle", 0.0)
    graph, files = split_weights(lowered.model)
    unbatched = reason_not_to_batch(graph, model.inputs)
    if not (unbatched or reference.batchable):
        unbatched = "a test run could not confirm that batching leaves the answers unchanged"
    if unbatched:
        model = replace(model, notes=(*model.notes, f"Requests are not batched: {unbatched}."))
    manifest = Manifest(
        producer=f"lowbit {importlib.metadata.version('lowbit')}",
        precision=plan.precisions or options.precision,
        inputs=model.inputs,
        outputs=model.outputs,
        batchable=not unbatched,
        samples=reference.recipes,
        variables=tuple(plan.variables),
        task=model.task.spec if model.task else None,
    )
    variables = {spec.name: as_feed(spec, plan.weights[spec.name].data) for spec in plan.variables}
    manifest = msgspec.structs.replace(
        manifest, token_axes=find_token_axes(graph, files, manifest, variables)
    )
    weights = join_weights(graph, files)
    members = {
        GRAPH_MEMBER: [memoryview(graph.SerializeToString(deterministic=True))],
        REPORT_MEMBER: [
            memoryview(msgspec.json.encode(_report(model, reference, trials, plan, options, measured)))
        ],
        **(model.task.members if model.task else {}),
        WEIGHTS_MEMBER: weights,
        **{spec.member: [plan.weights[spec.name].data.data] for spec in plan.variables},
    }
    try:
        write_bundle(output, manifest, members)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {output}: {error.strerror}.") from error
    return read_report(open_bundle(output, verify=False))


def _report(
    model: FloatModel,
    reference: Reference,
    trials: Trials,
    plan: Plan,
    options: Options,
    measured: tuple[OutputReport, ...],
) -> Report:
    notes = [*reference.notes, *model.notes, *plan.notes]
    if options.compresses and not any(stored.format for stored in plan.weights.values()):
        why = "no weight of this model qualifies" if plan.layers else "the model has no weights"
        why = "no narrower format is accurate enough" if plan.choices else why
        notes.append(f"Nothing was compressed: {why}.")
    if worst_error(measured) > _ALARMING_ERROR:
        notes.append(
            "An output is far from the source model's; try a wider precision, --keep or --max-error."
        )
    listed = (layer for layer in plan.layers if layer.name in model.variables or _is_notable(layer))
    return Report(
        precision=options.precision,
        task=model.task.spec.kind if model.task else None,
        stored_as=plan.precisions,
        source_bytes=model.source_bytes,
        measured_on="calibration" if trials.is_real else "made-up" if measured else "nothing",
        samples=len(trials.checking.feeds),
        sampled=trials.synthetic,
        calibrated=plan.is_calibrated,
        floor=options.floor if plan.choices and measured else None,
        max_error=options.max_error,
        min_agreement=options.min_agreement,
        min_cosine=options.min_cosine,
        fp16_as_integers=plan.requests_integers,
        outputs=measured,
        layers=tuple(_layer(layer, plan.weights[layer.name]) for layer in listed),
        passes=model.passes,
        notes=tuple(notes),
    )


def _is_notable(layer: Layer) -> bool:
    """The report leaves out biases, norms and shapes, unless they are large."""
    array = layer.array
    is_matrix = sum(size > 1 for size in array.shape) > 1 and array.size >= SMALLEST_WEIGHT_VALUES
    return bool(layer.uses) or is_matrix or array.nbytes >= _NOTABLE_BYTES


def _layer(layer: Layer, stored: StoredWeight) -> LayerReport:
    reasons, format, plain = [stored.reason], stored.format, layer.array.dtype.name
    if format:
        why = next(filter(None, (reason_to_decode(layer, use) for use in layer.uses)), None)
        reasons.append(why and f"decoded to fp32 in memory, since {why}")
    return LayerReport(
        name=layer.label,
        operators=tuple(sorted({use.node.op_type for use in layer.uses})),
        shape=layer.array.shape,
        format=format.name if format else _PLAIN_FORMATS.get(plain, plain),
        source_bytes=layer.array.nbytes,
        stored_bytes=stored.size_bytes(layer),
        relative_error=stored.relative_error,
        output_error=stored.output_error,
        reason="; ".join(filter(None, reasons)) or None,
        weight=layer.name,
    )
