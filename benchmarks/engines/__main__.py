"""Runs the engine benchmark. `prepare` converts and scores whatever is out of date, and `time` only times."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import datasets, tables
from benchmarks.engines import pages, results
from benchmarks.engines.cache import Prepared
from benchmarks.engines.cases import CASES, Case, Setup
from benchmarks.engines.results import Row, Run
from benchmarks.peers.engines import LOWBIT, ORT_FP32, openvino_version
from benchmarks.timing import interleave, median_ratio


def measure(case: Case, prepared: Sequence[Prepared], rounds: int, turn_seconds: float) -> list[Row]:
    """The first of `prepared` is the baseline."""
    seconds = {}
    with ExitStack() as stack:
        sessions = {x.engine.name: stack.enter_context(x.engine.load([x.folder], 1)) for x in prepared}
        for workload, feeds in case.workloads.items():
            for session in sessions.values():
                session.run(feeds)  # The first run at a shape plans memory, and may generate code.
            turns = {name: partial(session.turn, feeds, turn_seconds) for name, session in sessions.items()}
            seconds[workload] = interleave(turns, rounds)
    expected = prepared[0].outputs()

    def row(each: Prepared) -> Row:
        name, outputs = each.engine.name, each.outputs()
        return Row(
            name,
            {load: round(median_ratio(by[ORT_FP32.name], by[name]), 3) for load, by in seconds.items()},
            {load: round(statistics.median(by[name]) * 1e3, 3) for load, by in seconds.items()},
            format(case.score.of(outputs, expected), case.score.format_spec),
            round(datasets.relative_error(outputs, expected), 6),
            each.file_bytes(),
        )

    return [row(each) for each in prepared]


def check_prepared(prepared: Sequence[Prepared], must_be_current: bool) -> None:
    for each in prepared:
        subject = f"{each.case.title} for {each.engine.name}"
        if not (each.exists() and each.has_the_same_samples()):
            raise SystemExit(f"{subject} is not prepared; run `prepare` with the same options.")
        if not each.is_current():
            if must_be_current:
                raise SystemExit(f"{subject} is out of date, so it cannot be published; run `prepare`.")
            print(f"{subject} is out of date; timing it as it is.", file=sys.stderr)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    add = parser.add_argument
    add("step", nargs="?", choices=("prepare", "time"), help="by default both")
    add("--models", type=Path, required=True, help="the folder that export_models.py filled")
    add("--data", type=Path, help="the public data; without it, accuracy is measured on random inputs")
    add("--work", type=Path, default=Path("build/bench"), help="where converted models are kept")
    add("--openvino-python", type=Path, help="the Python of OpenVINO's environment; without it, no OpenVINO")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--precisions", nargs="*", choices=LOWBIT, default=list(LOWBIT), help="lowbit's; may be none")
    add("--peers", nargs="*", metavar="TEXT", help="only peers with TEXT in their names; may be none")
    add("--rounds", type=int, default=15)
    add("--turn-seconds", type=float, default=0.05)
    add("--samples", type=int, help="the most samples to score accuracy on; by default 24 to 256, by model")
    add("--write", action="store_true", help="store the figures for this kind of CPU, and rewrite the docs")
    add("--cpu-name", help="what the docs call this kind of CPU")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or (arguments.samples is not None and arguments.samples < 1):
        parser.error("--rounds and --samples must be at least 1")
    is_whole = arguments.peers is None and set(arguments.precisions) == set(LOWBIT)
    if arguments.write and not (is_whole and arguments.openvino_python and arguments.data):
        parser.error("--write needs --openvino-python and --data, and takes no --precisions or --peers")
    return arguments


def chosen(case: Case, arguments: argparse.Namespace) -> list[Prepared]:
    words = [""] if arguments.peers is None else arguments.peers
    peers = [peer for peer in case.peers if any(word.lower() in peer.name.lower() for word in words)]
    ours = [engine for precision, engine in LOWBIT.items() if precision in arguments.precisions]
    return [Prepared(case, engine, arguments.work) for engine in (ORT_FP32, *ours, *peers)]


def main() -> None:
    arguments = parse_arguments()
    python = arguments.openvino_python
    setup = Setup(arguments.models, arguments.data, arguments.samples, python)
    cases = {name: CASES[name](setup) for name in arguments.cases}
    everything = [each for case in cases.values() for each in chosen(case, arguments)]
    if arguments.step != "time":
        for each in everything:
            each.update()
    if arguments.step == "prepare":
        return
    check_prepared(everything, must_be_current=arguments.write)
    machine = tables.describe_machine() + (f", OpenVINO {openvino_version(python)}" if python else "")
    for name, case in cases.items():
        rows = measure(case, chosen(case, arguments), arguments.rounds, arguments.turn_seconds)
        method = f"{machine}; {arguments.rounds} rounds; scored on {len(case.scored)} {case.scored_on}."
        run = Run(case.title, case.score.heading, method, rows)
        print(pages.describe(run), end="\n\n", flush=True)
        if arguments.write:
            results.store(name, run, arguments.cpu_name)
            pages.write_pages(results.read_all())


if __name__ == "__main__":
    main()
