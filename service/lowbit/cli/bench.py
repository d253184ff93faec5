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
            help="A bundle, an .onnx file, a server, or a server's /v2/models/NAME.",
        ),
    ],
    baseline: Annotated[
        str | None,
        Option(metavar="MODEL.onnx", help="Also time this on ONNX Runtime, in turns, and print the ratio."),
    ] = None,
    seconds: Annotated[float, Option(min=0.01, help="For each measurement.")] = 3.0,
    concurrency: Annotated[
        int | None,
        Option(min=1, max=1024, help="Requests in flight for throughput: one a CPU, or 16 to a server."),
    ] = None,
    threads: Annotated[int, Option(min=1, help="For each run in this process.")] = 1,
    input_shape: Annotated[
        list[str] | None, Option(metavar="NAME=1,128", help="The shape of a made-up input.")
    ] = None,
    api_key: Annotated[str | None, Option(envvar="LOWBIT_API_KEY", help="For a server that has one.")] = None,
) -> None:
    """Measure latency one request at a time, then throughput with several in flight."""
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
    heading = f"{subject.title} on {subject.isa} kernels, with made-up {describe_shapes(subject.feeds)}"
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
