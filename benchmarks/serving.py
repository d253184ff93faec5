"""lowbit beside KServe, MLServer and mosec: requests a second on loopback, and the answers' accuracy."""

import argparse
import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import lowbit
from benchmarks import datasets, tables
from benchmarks.datasets import Feeds
from benchmarks.peers.engines import ORT_FP32, ORT_INT8
from benchmarks.peers.servers import Peer, running
from benchmarks.timing import interleave
from lowbit.examples import matmul_add
from lowbit.runtime.quota import cpu_quota

_CONNECTIONS = (1, 16)
_SCORED_SAMPLES = 16


@dataclass(frozen=True)
class Case:
    title: str
    peers: list[Peer]
    workloads: dict[str, list[Feeds]]
    is_text: bool


def _lowbit(source: Path, precision: str, work: Path) -> Peer:
    bundle = work / f"serving-{source.stem}-{precision}" / "model.lowbit"
    lowbit.compile(source, bundle, precision=precision)
    return Peer("lowbit", precision, bundle)


def _peers(source: Path, threads: int) -> list[Peer]:
    """Each with one worker on ``threads`` threads, and with a worker for each CPU; mosec also batching."""
    stock, cpus = partial(Peer, engine=ORT_FP32.name, model=source), cpu_quota()
    choices = ({"threads": threads}, {"workers": cpus})
    plain = [stock(server, **choice) for server in ("KServe", "MLServer", "mosec") for choice in choices]
    return [*plain, stock("mosec", workers=cpus, batch=8)]


def matmul_case(arguments: argparse.Namespace) -> Case:
    source = arguments.work / "matmul-add.onnx"
    onnx.save(matmul_add(batch=None, channels=4, rows=8, depth=16, columns=8).source, source)
    rng, shapes = np.random.default_rng(0), {"X": (4, 4, 8, 16), "Y": (4, 4, 16, 8), "A": (4, 4, 8, 8)}
    samples = [
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(4)
    ]
    return Case(
        "`matmul-add`", [_lowbit(source, "fp16", arguments.work), *_peers(source, 1)], {"": samples}, False
    )


def minilm_case(arguments: argparse.Namespace) -> Case:
    source, cpus = datasets.model_file(arguments.models, "minilm.onnx"), cpu_quota()
    workloads = {"16 tokens, ": [datasets.random_token_feeds("minilm", 16)]}
    if arguments.data:
        sentences = [first for first, *_ in datasets.evenly_spaced(datasets.stsb(arguments.data), 256)]
        order = np.random.default_rng(0).permutation(len(sentences))
        workloads["STS-B, "] = datasets.sentence_feeds(
            arguments.models, "minilm", [sentences[i] for i in order]
        )
    int8 = next(ORT_INT8.converted(source, arguments.work, reuse=True).glob("*.onnx"))
    quantized = [
        Peer("mosec", ORT_INT8.name, int8, threads=cpus),
        Peer("mosec", ORT_INT8.name, int8, cpus, batch=8),
    ]
    ours = [_lowbit(source, precision, arguments.work) for precision in ("fp8", "int8", "int4")]
    return Case("MiniLM", [*ours, *_peers(source, cpus), *quantized], workloads, True)


CASES = {"matmul-add": matmul_case, "minilm": minilm_case}


def measure(case: Case, arguments: argparse.Namespace) -> list[dict[str, str]]:
    scored = list(case.workloads.values())[-1][:_SCORED_SAMPLES]
    rows: dict[str, dict[str, str]] = {peer.name: {"Server": peer.name} for peer in case.peers}
    with ExitStack() as stack:
        servers = {}
        for peer in case.peers:
            print(f"{case.title}: starting {peer.name} ({peer.settings})", file=sys.stderr)
            servers[peer] = stack.enter_context(running(peer, arguments.environments, scored[0]))
        for label, samples in case.workloads.items():
            for connections in _CONNECTIONS:
                turns = {
                    peer: partial(
                        server.requests_a_second, f"load{label}", samples, connections, arguments.seconds
                    )
                    for peer, server in servers.items()
                }
                for peer in case.peers:
                    if peer.server == "lowbit":
                        turns[peer]()  # Its pool grows under load.
                rates = {
                    peer: statistics.median(each)
                    for peer, each in interleave(turns, arguments.rounds).items()
                }
                _fill_column(rows, f"{label}{connections} connection{'s' * (connections > 1)}", rates)
        answers = {peer.name: [server.infer(feeds) for feeds in scored] for peer, server in servers.items()}
    heading, score = (
        ("Cosine to fp32", datasets.mean_cosine)
        if case.is_text
        else ("Relative error", datasets.relative_error)
    )
    for name, row in rows.items():
        row[heading] = f"{score(answers[name], answers[f'KServe, {ORT_FP32.name}']):.4f}"
    return list(rows.values())


def _fill_column(rows: dict[str, dict[str, str]], heading: str, rates: dict[Peer, float]) -> None:
    for name, row in rows.items():
        best = max((peer for peer in rates if peer.name == name), key=rates.__getitem__)
        row[heading] = f"{rates[best]:,.0f}" + ("" if best.server == "lowbit" else f" ({best.settings})")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, required=True, help="the folder that export_models.py filled")
    add("--environments", type=Path, required=True, help="holds the environments kserve, mlserver and mosec")
    add("--data", type=Path, help="the public data; without it, no sentences of mixed lengths")
    add("--work", type=Path, default=Path("build/bench"), help="where converted models are kept")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--rounds", type=int, default=5)
    add("--seconds", type=int, default=1, help="of each turn")
    add("--write", action="store_true", help="rewrite these cases' tables in docs/benchmarks.md")
    arguments = parser.parse_args(argv)
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        case = CASES[name](arguments)
        rounds = f"{arguments.rounds} rounds of {arguments.seconds} s"
        method = f"{tables.describe_machine()}; {cpu_quota()} CPUs; {rounds}."
        section = "\n\n".join([f"### Serving {case.title}", tables.table(measure(case, arguments)), method])
        print(section, end="\n\n", flush=True)
        if arguments.write:
            tables.write_section(f"serving:{name}", section)


if __name__ == "__main__":
    main()
