"""What each shortcut on the request path buys: requests a second on a tiny model, with one turned off."""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import lowbit
from benchmarks import tables
from benchmarks.peers.servers import Peer, running
from benchmarks.server import LOWBIT
from benchmarks.timing import interleave, median_ratio
from lowbit.examples import matmul_add

_SHAPES = {"X": (4, 4, 8, 16), "Y": (4, 4, 16, 8), "A": (4, 4, 8, 8)}
_BASELINE = "Nothing"


def _patched(module: str, name: str, value: str) -> tuple[str, ...]:
    patch = f"import re, lowbit.api.http.{module} as m; assert m.{name}; m.{name} = {value}"
    return sys.executable, "-c", f"{patch}; from lowbit.cli.main import main; main()", "serve"


_COMMANDS = {
    _BASELINE: (*LOWBIT, "serve"),
    "Nothing, in a second server": (*LOWBIT, "serve"),
    "Bypassing FastAPI": _patched("middleware", "_INFER_PATH", "re.compile('never')"),
    "One write for each reply": _patched("connection", "_CoalescingTransport", "lambda plain: plain"),
    "Polling and borrowed threads": (*LOWBIT, "serve", "--threads", "1"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="of one second for each server")
    rounds, rng = parser.parse_args().rounds, np.random.default_rng(0)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in _SHAPES.items()}
    rows = {name: {"Turned off": name} for name in _COMMANDS}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bundle = Path(folder, "model.lowbit")
        model = matmul_add(batch=None, channels=4, rows=8, depth=16, columns=8).source
        lowbit.compile(model, bundle, precision="fp16")
        servers = {
            name: stack.enter_context(running(Peer("lowbit", "", bundle, command=command), Path(), feeds))
            for name, command in _COMMANDS.items()
        }
        for connections in (1, 16):
            turns = {
                n: partial(s.requests_a_second, "load", [feeds], connections, 1) for n, s in servers.items()
            }
            rates = interleave(turns, rounds)
            for name, row in rows.items():
                rate, ratio = statistics.median(rates[name]), median_ratio(rates[name], rates[_BASELINE])
                row[f"{connections} connection{'s' * (connections > 1)}"] = f"{ratio:.2f} ({rate:,.0f})"
    print(f"{tables.table(list(rows.values()))}\n\n{tables.describe_machine()}; {rounds} rounds of 1 s.")


if __name__ == "__main__":
    main()
