"""gRPC's rate as a share of HTTP's, with Triton's clients sending one sentence as binary tensors to MiniLM.

The protocols take turns on one server, and each figure is the median of the turns' ratios.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
import tritonclient.grpc
import tritonclient.http

import lowbit
from support.server import Server

TARGET = 0.8
CALLERS = (1, 16)


def rate(triton: ModuleType, address: str, tokens: int, callers: int, seconds: float) -> float:
    ids = np.arange(2000, 2000 + tokens)[None]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    def call(_: int) -> float:
        inputs = [
            triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x) for name, x in feeds.items()
        ]
        with triton.InferenceServerClient(address) as client:
            client.infer("minilm", inputs)  # connects
            started, count = time.monotonic(), 0
            while (elapsed := time.monotonic() - started) < seconds:
                client.infer("minilm", inputs).as_numpy("last_hidden_state")
                count += 1
        return count / elapsed

    with ThreadPoolExecutor(callers) as threads:
        return sum(threads.map(call, range(callers)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="MiniLM, as an ONNX file or as minilm.lowbit")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each protocol in each turn")
    options = parser.parse_args()
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        bundle = options.model.absolute()
        if bundle.suffix == ".onnx":
            lowbit.compile(options.model, bundle := Path(folder, "minilm.lowbit"))
        with Server(Path(folder), bundle, "--grpc-port=0") as server:
            sides = ((tritonclient.http, server.address), (tritonclient.grpc, server.grpc_address))
            for callers in CALLERS:
                load = (options.tokens, callers, options.seconds)
                rate(*sides[0], *load)  # the pool grows meanwhile
                turns = [[rate(*side, *load) for side in sides] for _ in range(options.turns)]
                http, grpc = map(statistics.median, zip(*turns, strict=True))
                ratios = sorted(over_grpc / over_http for over_http, over_grpc in turns)
                shares.append(statistics.median(ratios))
                print(
                    f"{callers:2} callers: HTTP {http:.0f}/s, gRPC {grpc:.0f}/s;"
                    f" {shares[-1]:.2f} of HTTP ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                )
    sys.exit(f"That is under the target of {TARGET}." if min(shares) < TARGET else 0)


if __name__ == "__main__":
    main()
