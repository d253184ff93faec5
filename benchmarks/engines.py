"""lowbit beside ONNX Runtime and OpenVINO: speed-up over ONNX Runtime fp32, accuracy and file size."""

import argparse
import math
import shutil
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import datasets, tables
from benchmarks.cases import CASES, Accuracy, Case, Setup
from benchmarks.chart import speedup_chart
from benchmarks.peers.engines import ORT_FP32, Session, openvino_version
from benchmarks.timing import interleave, median_ratio

_ON_TWO_THREADS = "{} on two threads"


@dataclass(frozen=True)
class Results:
    """A case's figures, by the name of the engine."""

    file_bytes: dict[str, int]
    accuracy: Accuracy
    scores: dict[str, float]
    seconds: dict[str, dict[str, list[float]]]
    """By workload, then by engine, for each round."""

    def speedup(self, workload: str, name: str, over: str = ORT_FP32.name) -> float:
        return median_ratio(self.seconds[workload][over], self.seconds[workload][name])


def measure(case: Case, work: Path, reuse_bundles: bool, rounds: int, turn_seconds: float) -> Results:
    file_bytes: dict[str, int] = {}
    sessions: dict[str, Session] = {}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=work)))
        for engine in case.engines:
            print(f"{case.title}: preparing {engine.name}", file=sys.stderr)
            folder = engine.converted(case.source, work, reuse=reuse_bundles or not engine.is_lowbit)
            file_bytes[engine.name] = sum(file.stat().st_size for file in folder.iterdir())
            # Real copies, since two maps of one file would share their pages.
            copies = range(1, math.ceil(case.min_weight_bytes / file_bytes[engine.name]))
            folders = [folder, *(shutil.copytree(folder, scratch / f"{folder.name}-{i}") for i in copies)]
            sessions[engine.name] = stack.enter_context(engine.load(folders, 1))
            if case.two_threads:
                sessions[_ON_TWO_THREADS.format(engine.name)] = stack.enter_context(engine.load(folders, 2))
        accuracy = case.accuracy or Accuracy(
            "Relative error, random inputs", datasets.relative_error, list(case.workloads.values())
        )
        outputs = {name: [sessions[name].run(feeds) for feeds in accuracy.samples] for name in file_bytes}
        scores = {name: accuracy.score(outputs[name], outputs[ORT_FP32.name]) for name in file_bytes}
        seconds = {
            workload: interleave(
                {n: partial(s.turn, feeds, turn_seconds) for n, s in sessions.items()}, rounds
            )
            for workload, feeds in case.workloads.items()
        }
    return Results(file_bytes, accuracy, scores, seconds)


def table_row(case: Case, results: Results, name: str) -> dict[str, str]:
    row = {"Engine": name}
    for workload, seconds in results.seconds.items():
        milliseconds = statistics.median(seconds[name]) * 1e3
        row[f"Speed-up, {workload}"] = f"{results.speedup(workload, name):.2f} ({milliseconds:.2f} ms)"
        if case.two_threads:
            row["Two threads over one"] = (
                f"{results.speedup(workload, _ON_TWO_THREADS.format(name), name):.2f}"
            )
        if case.second_baseline in case.engines:
            over = case.second_baseline.name
            row[f"Over {over}"] = f"{results.speedup(workload, name, over):.2f}"
    size = results.file_bytes[name]
    row[results.accuracy.heading] = format(results.scores[name], results.accuracy.format_spec)
    row["File"] = f"{size / 1e6:.2f} MB ({size / results.file_bytes[ORT_FP32.name]:.1%})"
    return row


def write_chart(name: str, case: Case, results: Results) -> str:
    """Write the case's chart beside the page, and return the Markdown that shows it."""
    title = f"{case.title} on one thread: speed-up over {ORT_FP32.name}"
    panels = {load: {n: results.speedup(load, n) for n in results.scores} for load in case.workloads}
    path = tables.PAGE.with_name(f"benchmarks-{name}.svg")
    path.write_text(speedup_chart(title, panels), encoding="utf-8")
    return f"![{title}]({path.name})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, required=True, help="the folder that export_models.py filled")
    add("--data", type=Path, help="the public data; without it, accuracy is measured on random inputs")
    add("--work", type=Path, default=Path("build/bench"), help="where converted models are kept")
    add("--openvino-python", type=Path, help="the Python of OpenVINO's environment; without it, no OpenVINO")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--engines", nargs="+", metavar="TEXT", help="only the baseline and engines with TEXT in their names")
    add("--rounds", type=int, default=15)
    add("--turn-seconds", type=float, default=0.1)
    add("--samples", type=int, default=256, help="the most samples to score accuracy on")
    add("--reuse-bundles", action="store_true", help="do not recompile lowbit's bundles")
    add("--write", action="store_true", help="rewrite these cases' tables and charts in docs/benchmarks.md")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.samples) < 1:
        parser.error("--rounds and --samples must be at least 1")
    if arguments.write and (arguments.engines or not arguments.openvino_python):
        parser.error("--write publishes every engine; give --openvino-python and leave out --engines")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    python = arguments.openvino_python
    setup = Setup(arguments.models, arguments.work, arguments.data, arguments.samples, python)
    machine = tables.describe_machine() + (f", OpenVINO {openvino_version(python)}" if python else "")
    for name in arguments.cases:
        case = CASES[name](setup)
        if arguments.engines:
            wanted = [text.lower() for text in (ORT_FP32.name, *arguments.engines)]
            case = replace(
                case, engines=[e for e in case.engines if any(t in e.name.lower() for t in wanted)]
            )
        results = measure(case, setup.work, arguments.reuse_bundles, arguments.rounds, arguments.turn_seconds)
        blocks = [
            f"### {case.title}",
            tables.table([table_row(case, results, engine.name) for engine in case.engines]),
            f"{machine}; {arguments.rounds} rounds.",
        ]
        print(*blocks, sep="\n\n", end="\n\n", flush=True)
        if arguments.write:
            charts = [write_chart(name, case, results)] if case.charted else []
            tables.write_section(f"engines:{name}", "\n\n".join(blocks + charts))


if __name__ == "__main__":
    main()
