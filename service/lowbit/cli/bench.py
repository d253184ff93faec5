"""``lowbit bench``."""

from typing import Annotated

from typer import Argument, Option

from lowbit.compiler.options import parse_options


def bench(
    target: Annotated[
        str, Argument(metavar="BUNDLE|URL", help="A bundle, a server, or a server's /v2/models/NAME.")
    ],
    seconds: Annotated[float, Option(min=0.01, help="For each of the two measurements.")] = 3.0,
    concurrency: Annotated[
        int | None,
        Option(min=1, max=1024, help="Requests in flight for throughput: one a CPU, or 16 to a server."),
    ] = None,
    threads: Annotated[int, Option(min=1, help="For each run of a bundle.")] = 1,
    input_shape: Annotated[
        list[str] | None, Option(metavar="NAME=1,128", help="The shape of a made-up input.")
    ] = None,
    api_key: Annotated[str | None, Option(envvar="LOWBIT_API_KEY", help="For a server that has one.")] = None,
) -> None:
    """Measure latency one request at a time, then throughput with several in flight."""
    import numpy as np

    from lowbit.cli.benchmarking.targets import bundle_target, server_target, time_calls
    from lowbit.cli.display import console

    shapes = parse_options(input_shape=input_shape).input_shape
    is_server = target.startswith(("http://", "https://"))
    subject = server_target(target, shapes, api_key) if is_server else bundle_target(target, shapes, threads)
    in_flight = concurrency or subject.concurrency
    inputs = ", ".join(f"{name} {list(value.shape)}" for name, value in subject.feeds.items())
    console().print(
        f"{subject.title} on {subject.isa} kernels, with made-up {inputs or 'nothing'}", soft_wrap=True
    )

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
