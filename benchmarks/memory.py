"""The memory of four workers serving DistilBERT at fp8, beside four plain ONNX Runtime processes. Linux only.

PSS splits each shared page among the processes that map it, so a sum of PSS counts it once. This process
never loads ONNX Runtime or the bundle, and so takes no share of their pages.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import psutil

from benchmarks import datasets, tables
from benchmarks.datasets import Feeds
from benchmarks.server import LOWBIT, serving

WORKERS, CLIENTS = 4, 16

# Runs the requests that it is sent, says so, and stays until its input closes.
PLAIN_PROCESS = """
import pickle, sys, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
for feeds in pickle.load(sys.stdin.buffer):
    session.run(None, feeds)
print("done", flush=True)
sys.stdin.read()
"""


def pss_bytes(processes: Sequence[psutil.Process]) -> list[int]:
    return [process.memory_full_info().pss for process in processes]


def measure_lowbit(source: Path, requests: Sequence[Feeds]) -> list[int]:
    """The PSS of the server and of each process under it, after it has answered the requests."""
    with ExitStack() as stack:
        bundle = Path(stack.enter_context(tempfile.TemporaryDirectory()), "distilbert.lowbit")
        command = [*LOWBIT, "compile", source, "-o", bundle, "--precision", "fp8"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        url, pid = stack.enter_context(serving(bundle, "--workers", str(WORKERS)))
        client = stack.enter_context(httpx2.Client(timeout=60, trust_env=False))

        def infer(feeds: Feeds) -> None:
            inputs = [
                {"name": name, "datatype": "INT64", "shape": value.shape, "data": value.tolist()}
                for name, value in feeds.items()
            ]
            client.post(f"{url}/infer", json={"inputs": inputs}).raise_for_status()

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(infer, requests))
        server = psutil.Process(pid)
        return pss_bytes([server, *server.children(recursive=True)])


def measure_onnx_runtime(source: Path, requests: Sequence[Feeds]) -> list[int]:
    """The PSS of each plain process, after it has run its share of the requests."""
    command = [sys.executable, "-c", PLAIN_PROCESS, source]
    with ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for _ in range(WORKERS)
        ]
        for index, child in enumerate(children):
            pickle.dump(requests[index::WORKERS], child.stdin)
            child.stdin.flush()
        if not all(child.stdout.readline() for child in children):
            raise SystemExit("An ONNX Runtime process failed; its error is above.")
        return pss_bytes([psutil.Process(child.pid) for child in children])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="the folder that export_models.py filled")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--write", action="store_true", help="rewrite the table in docs/benchmarks.md")
    arguments = parser.parse_args()
    source = datasets.model_file(arguments.models, "distilbert.onnx")
    lengths = [(16, 32, 64, 128)[index // WORKERS % 4] for index in range(arguments.requests)]
    requests = [datasets.random_token_feeds("distilbert", tokens) for tokens in lengths]
    measured = {
        f"`lowbit serve --workers {WORKERS}` at fp8, server included": measure_lowbit(source, requests),
        "Plain ONNX Runtime at fp32, no server": measure_onnx_runtime(source, requests),
    }
    rows = [
        {"DistilBERT": name, "Processes": str(len(sizes)), "Summed PSS": f"{sum(sizes) / 1e6:,.0f} MB"}
        for name, sizes in measured.items()
    ]
    method = f"after {len(requests)} requests of 16 to 128 tokens, which {CLIENTS} clients sent to lowbit"
    body = f"{tables.table(rows)}\n\n{tables.describe_machine()}; {method}."
    print(body)
    if arguments.write:
        tables.write_section("memory", body)


if __name__ == "__main__":
    main()
