"""Measures the graph that will be served, and writes it with its report."""

import importlib.metadata

import msgspec

from lowbit.bundle.manifest import GRAPH_MEMBER, REPORT_MEMBER, WEIGHTS_MEMBER, Manifest
from lowbit.bundle.writer import write_bundle
from lowbit.compiler.job import Job
from lowbit.compiler.reporting import make_report
from lowbit.compiler.serialize import join_weights, split_weights
from lowbit.compiler.verification.comparison import compare
from lowbit.errors import InferenceError, InvalidInputError, ModelError


def verify(job: Job) -> None:
    try:
        job.measured = compare(*job.checked_answers(job.plan))
    except InferenceError as error:
        raise ModelError(f"Compressed, the model fails where the source runs; use --keep. {error}") from error


def write(job: Job) -> None:
    graph, files = split_weights(job.lowered(job.plan))
    weights = join_weights(graph, files)
    manifest = Manifest(
        producer=f"lowbit {importlib.metadata.version('lowbit')}",
        precision=job.options.precision,
        inputs=job.inputs,
        outputs=job.outputs,
        batchable=job.batchable,
        samples=job.samples,
        variables=tuple(job.variable_specs.values()),
    )
    members = {
        GRAPH_MEMBER: [memoryview(graph.SerializeToString(deterministic=True))],
        REPORT_MEMBER: [memoryview(msgspec.json.encode(make_report(job)))],
        WEIGHTS_MEMBER: weights,
        **{spec.member: [job.plan[spec.name].data.data] for spec in manifest.variables},
    }
    try:
        write_bundle(job.output, manifest, members)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {job.output}: {error.strerror}.") from error
