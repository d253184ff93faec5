"""A server's time and memory at ten times the batch, the body and the number of models. Linux only."""

import argparse
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import onnx.parser
import psutil

import lowbit
from benchmarks import datasets, tables, wires
from benchmarks.datasets import Feeds
from benchmarks.server import serving

Cost = tuple[float, int]
"""Seconds and bytes."""

_NEGATION = '<ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
_REQUESTS = 7


def _family(pid: int) -> list[psutil.Process]:
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def _status_bytes(pid: int, field: str) -> int:
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in _family(pid))
    return sum(int(re.findall(rf"{field}:\s*(\d+)", status)[0]) << 10 for status in statuses)


def request_cost(bundle: Path, wire: wires.Wire, feeds: Feeds) -> Cost:
    """The median time of a request, and how far peak memory rose above that of the idle server."""
    body, headers = wire.encode(feeds)
    with (
        serving(bundle, "--workers", "1") as (url, pid),
        httpx2.Client(trust_env=False, timeout=60) as client,
    ):
        for process in _family(pid):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak of start-up.
        idle_bytes, times = _status_bytes(pid, "VmRSS"), []
        for _ in range(_REQUESTS):
            started = time.perf_counter()
            client.post(f"{url}/infer", content=body, headers=headers).raise_for_status()
            times.append(time.perf_counter() - started)
        return statistics.median(times), _status_bytes(pid, "VmHWM") - idle_bytes


def models_cost(bundle: Path, count: int) -> Cost:
    """The time until every model is ready, and the summed PSS then."""
    with tempfile.TemporaryDirectory() as folder:
        copies = [str(shutil.copy(bundle, Path(folder, f"copy{i}.lowbit"))) for i in range(1, count)]
        started = time.perf_counter()
        with serving(bundle, *copies) as (_, pid):
            return time.perf_counter() - started, sum(p.memory_full_info().pss for p in _family(pid))


def row(name: str, amount: int, cost: Callable[[int], Cost]) -> dict[str, str]:
    (seconds, size), (more_seconds, more_size) = cost(amount), cost(10 * amount)
    return {
        "Ten times the": f"{name}: {amount:,} to {10 * amount:,}",
        "Time": f"{more_seconds / seconds:.1f} x ({seconds * 1e3:,.0f} to {more_seconds * 1e3:,.0f} ms)",
        "Memory": f"{more_size / size:.1f} x ({size / 1e6:,.0f} to {more_size / 1e6:,.0f} MB)",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="the folder that export_models.py filled")
    parser.add_argument("--write", action="store_true", help="rewrite the table in docs/benchmarks.md")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        minilm, negation = Path(folder, "minilm.lowbit"), Path(folder, "negation.lowbit")
        lowbit.compile(datasets.model_file(arguments.models, "minilm.onnx"), minilm, precision="fp8")
        lowbit.compile(onnx.parser.parse_model(_NEGATION), negation)
        sentence = datasets.random_token_feeds("minilm", 32)

        def batch_cost(rows: int) -> Cost:
            return request_cost(minilm, wires.BINARY, {k: x.repeat(rows, 0) for k, x in sentence.items()})

        def body_cost(wire: wires.Wire, values: int) -> Cost:
            x = np.random.default_rng(0).standard_normal(values, np.float32)
            return request_cost(negation, wire, {"x": x})

        rows = [
            row("batch, MiniLM sentences of 32 tokens", 8, batch_cost),
            row("binary body, floats", 1_000_000, partial(body_cost, wires.BINARY)),
            row("JSON body, floats", 200_000, partial(body_cost, wires.JSON)),
            row("number of models", 2, partial(models_cost, negation)),
        ]
    body = f"{tables.table(rows)}\n\n{tables.describe_machine()}."
    print(body)
    if arguments.write:
        tables.write_section("scaling", body)


if __name__ == "__main__":
    main()
