"""``lowbit bench``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lowbit.compiler.options import parse_options


def bench(
    target: Annotated[
        str,
        Argument(
            metavar="BUNDLE|ONNX|URL",
            help="A .lowbit file, an .onnx file, or a server's URL. If the server has several models, add"
            " /v2/models/NAME.",
        ),
    ],
    baseline: Annotated[
        str | None,
        Option(metavar="MODEL.onnx", help="Compare the speed with this model on ONNX Runtime."),
    ] = None,
    seconds: Annotated[float, Option(min=0.01, help="How long each measurement lasts.")] = 3.0,
    concurrency: Annotated[
        int | None,
        Option(
            min=1,
            max=1024,
            help="How many requests run at once while measuring throughput. The default is the number"
            " of CPUs, or 16 for a server.",
        ),
    ] = None,
    threads: Annotated[int, Option(min=1, help="How many threads a local model uses.")] = 1,
    input_shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=1,128", help="The shape of a test input. Repeat it for each input."),
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="LOWBIT_API_KEY", help="The server's key, if it has one.")
    ] = None,
) -> None:
    """Measure a model's latency and throughput.

    Latency is measured with one request at a time, and throughput with several at once.
    """
    import numpy as np

    from lowbit.bundle.reader import open_bundle
    from lowbit.cli.benchmarking.baseline import OnnxModel, compare
    from lowbit.cli.benchmarking.speed import describe_shapes
    from lowbit.cli.benchmarking.targets import open_target, time_calls
    from lowbit.cli.display import console
    from lowbit.report.text import printable
    from lowbit.runtime.cpu import cpu_name

    shapes = parse_options(input_shape=input_shape).input_shape
    subject = open_target(target, shapes, threads, api_key)
    task = (
        open_bundle(target, verify=False).manifest.task
        if baseline and Path(target).suffix == ".lowbit"
        else None
    )
    source = None if baseline is None else OnnxModel(baseline, threads, task).call_with(subject.feeds)
    in_flight = concurrency or subject.concurrency
    heading = f"{subject.title} on {subject.isa} kernels, with synthetic {describe_shapes(subject.feeds)}"
    console().print(printable(heading), soft_wrap=True)

    time_calls(subject, 1, seconds / 10)
    latencies, _ = time_calls(subject, 1, seconds)
    p50, p95, p99 = np.percentile(latencies, (50, 95, 99)) * 1e3
    console().print(
        f"Synchronous:  p50 {p50:.3f} ms, p95 {p95:.3f} ms, p99 {p99:.3f} ms ({len(latencies)} requests)"
    )
    time_calls(subject, in_flight, seconds / 3)  # A server's pool grows meanwhile.
    latencies, elapsed_seconds = time_calls(subject, in_flight, seconds)
    console().print(
        f"Asynchronous: {len(latencies) / elapsed_seconds:.1f} requests a second, {in_flight} in flight"
    )
    if baseline and source:
        with subject.connect() as call:
            found = compare(call, source, seconds).describe(baseline)
        on = "one thread" if threads == 1 else f"{threads} threads"
        console().print(f"Baseline:     {found}, on {on} of {cpu_name()}", soft_wrap=True)
