"""The line on speed that ends the report of ``lowbit compile``.

It is never stored: times differ from run to run, and the same source must give the same bundle.
"""

from pathlib import Path

from lowbit.bundle.reader import open_bundle
from lowbit.bundle.samples import make_inputs
from lowbit.cli.benchmarking.baseline import Feeds, OnnxModel, compare
from lowbit.errors import LowbitError
from lowbit.kernels.library import active_isa
from lowbit.runtime.cpu import cpu_name
from lowbit.runtime.session import Session

_SECONDS = 1.0
_MOST_SOURCE_BYTES = 1 << 30  # ONNX Runtime copies the weights, which would double what compiling needs.


def describe_speed(path: Path, source: str, source_bytes: int) -> str:
    """Says why, if the bundle cannot be timed. That is no reason for compiling to fail."""
    if open_bundle(path, verify=False).manifest.task:  # Its source would have to be imported again.
        return f"To time it beside its source, run `lowbit bench {path} --baseline {source}`."
    if source_bytes > _MOST_SOURCE_BYTES:
        return f"Speed: not measured for a source over 1 GiB; run `lowbit bench {path} --baseline {source}`."
    try:
        bundle = open_bundle(path, verify=False)
        inputs, recipes = bundle.manifest.inputs, bundle.manifest.samples
        if len(recipes) < len(inputs):
            return "Speed: not measured, because no synthetic input would run."
        session, feeds = Session(bundle, threads=1), make_inputs(inputs, recipes)
        found = compare(lambda: session.run(feeds), OnnxModel(source, threads=1).call_with(feeds), _SECONDS)
    except LowbitError as error:
        return f"Speed: not measured. {error}"
    return (
        f"Speed: {found.describe('the source')}, with {describe_shapes(feeds)},"
        f" on one thread of {cpu_name()} ({active_isa()} kernels)."
    )


def describe_shapes(feeds: Feeds) -> str:
    return ", ".join(f"{name} {list(value.shape)}" for name, value in feeds.items()) or "nothing"
