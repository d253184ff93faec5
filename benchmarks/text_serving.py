"""Raw sentences to MiniLM: lowbit beside other embeddings servers, and what packing and spreading give."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import datasets, tables
from benchmarks.datasets import Feeds
from benchmarks.peers import text_servers
from benchmarks.peers.engines import ORT_FP32, ORT_INT8
from benchmarks.peers.servers import Peer, Running
from benchmarks.timing import interleave, median_ratio
from lowbit.runtime.batching import Batching, RowBatching
from lowbit.runtime.quota import cpu_quota

_LOADS = {"1 connection": (1, 1), "16 connections": (16, 1), "32 in a request": (4, 32)}
"""Connections, and sentences in a request."""
_BARE = "No server, ONNX Runtime int8"
_SENTENCES, _SCORED = 512, 64
_SHORTEST, _LONGEST = 4, 256


def _request(texts: Sequence[str]) -> Feeds:
    return {"input": np.array(texts)}


def _source(arguments: argparse.Namespace) -> Path:
    return datasets.model_file(arguments.models, "minilm.onnx")


def _bare_rate(run: Callable[[Feeds], object], sentences: Sequence[Feeds]) -> float:
    """One thread's sentences a second on batches of equal length, times the CPUs."""
    by_length = defaultdict(list)
    for feeds in sentences:
        by_length[feeds["input_ids"].size].append(feeds)
    batches = [
        RowBatching.join(each[i : i + 32]) for each in by_length.values() for i in range(0, len(each), 32)
    ]
    start = time.perf_counter()
    for batch in batches:
        run(batch)
    return len(sentences) / (time.perf_counter() - start) * cpu_quota()


def compare(servers: dict[Peer, Running], sentences: list[str], arguments: argparse.Namespace) -> str:
    rows = {name: {"Server": name} for name in (*(peer.name for peer in servers), _BARE)}
    tokenized = datasets.sentence_feeds(arguments.models, "minilm", sentences)
    with ORT_INT8.load([ORT_INT8.converted(_source(arguments), arguments.work)], 1) as bare:
        for heading, (connections, size) in _LOADS.items():
            requests = [_request(sentences[i : i + size]) for i in range(0, len(sentences), size)]
            seconds = arguments.seconds * (1 if size == 1 else 3)
            turns = {
                peer: partial(server.requests_a_second, f"load{size}", requests, connections, seconds)
                for peer, server in servers.items()
            }
            next(iter(turns.values()))()  # lowbit's pool grows under load.
            found = interleave(turns | {_BARE: partial(_bare_rate, bare.run, tokenized)}, arguments.rounds)
            rates = {peer: statistics.median(each) for peer, each in found.items()}
            rows[_BARE][heading] = f"{rates[_BARE]:,.0f}" if connections > 1 else ""
            for peer in sorted(servers, key=rates.__getitem__):
                settings = "" if peer.server == "lowbit" else f" ({peer.settings})"
                rows[peer.name][heading] = f"{rates[peer] * size:,.0f}{settings}"
    with ORT_FP32.load([ORT_FP32.converted(_source(arguments), arguments.work)], 1) as exact:
        expected = datasets.embeddings([exact.run(feeds) for feeds in tokenized[:_SCORED]])
    rows[_BARE]["Cosine to fp32"] = ""
    for peer, server in servers.items():
        cosines = (server.infer(_request(sentences[:_SCORED])) * expected).sum(axis=1)
        rows[peer.name]["Cosine to fp32"] = f"{cosines.mean():.4f}"
    return tables.table(list(rows.values()))


def _passages(lengths: Sequence[int], sentences: Sequence[str], models: Path) -> list[Feeds]:
    """A passage of each length in tokens, counting the two that the tokenizer adds."""
    words = sorted({word for sentence in sentences for word in sentence.lower().split()})
    sizes = (feeds["input_ids"].size for feeds in datasets.sentence_feeds(models, "minilm", words))
    single, rng = (
        [word for word, size in zip(words, sizes, strict=True) if size == 3],
        np.random.default_rng(0),
    )
    return [_request([" ".join(rng.choice(single, length - 2))]) for length in lengths]


def packing(server: Running, sentences: list[str], arguments: argparse.Namespace) -> str:
    mean = (_SHORTEST + _LONGEST) // 2
    # Each is followed by its complement, so that any stretch of them has the mean length.
    drawn = np.random.default_rng(0).permutation(np.arange(_SHORTEST, _LONGEST + 1))
    lengths = {"mixed": np.stack([drawn, 2 * mean - drawn], axis=1).ravel().tolist(), "equal": [mean] * 64}
    turns = {
        name: partial(
            server.requests_a_second,
            name,
            _passages(each, sentences, arguments.models),
            16,
            3 * arguments.seconds,
        )
        for name, each in lengths.items()
    }
    rates = interleave(turns, arguments.rounds)
    return (
        f"On passages of {_SHORTEST} to {_LONGEST} tokens from 16 callers, lowbit does"
        f" {statistics.median(rates['mixed']) * mean:,.0f} tokens a second, which is"
        f" {median_ratio(rates['mixed'], rates['equal']):.0%} of its rate when all have {mean}."
    )


def fairness(server: Running, sentences: list[str], arguments: argparse.Namespace) -> str:
    many, waits = (sentences * 4)[:2048], []
    tokens = sum(
        feeds["input_ids"].size for feeds in datasets.sentence_feeds(arguments.models, "minilm", many)
    )
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.infer, _request(many))
        while not large.done() and len(waits) < 200:
            time.sleep(0.05)
            waits.append(server.seconds_to_answer(_request(sentences[:1])))
        large.result()
    batch_seconds = (time.perf_counter() - start) * cpu_quota() / (tokens / Batching.max_tokens)
    return (
        f"While a request for {len(many):,} sentences runs, a single sentence is answered in a median of"
        f" {statistics.median(waits) * 1e3:.0f} ms, and at most {max(waits) * 1e3:.0f} ms. A full batch takes"
        f" {batch_seconds * 1e3:.0f} ms."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, required=True, help="the folder that export_models.py filled")
    add("--environments", type=Path, required=True, help="holds gguf, infinity, llama.cpp and mosec")
    add("--data", type=Path, required=True, help="the public data")
    add("--work", type=Path, default=Path("build/bench"), help="where converted models are kept")
    add("--peers", nargs="*", default=["llama.cpp", "Infinity", "mosec"])
    add("--rounds", type=int, default=5)
    add("--seconds", type=int, default=1, help="of each turn")
    add("--write", action="store_true", help="rewrite the section in docs/benchmarks.md")
    arguments = parser.parse_args()
    sentences = [first for first, *_ in datasets.evenly_spaced(datasets.stsb(arguments.data), _SENTENCES)]
    sentences = np.random.default_rng(0).permutation(sentences).tolist()
    peers = text_servers.prepare(arguments.models, arguments.environments, arguments.work)
    with ExitStack() as stack:
        servers = {
            peer: stack.enter_context(text_servers.running(peer, arguments.environments, _request(["a"])))
            for peer in peers
            if peer.server in ("lowbit", *arguments.peers)
        }
        parts = [compare(servers, sentences, arguments)]
        parts.append(f"{tables.describe_machine()}; {cpu_quota()} CPUs; {arguments.rounds} rounds.")
        parts += [each(servers[peers[0]], sentences, arguments) for each in (packing, fairness)]
    print(section := "\n\n".join(parts))
    if arguments.write:
        tables.write_section("serving:text", section)


if __name__ == "__main__":
    main()
