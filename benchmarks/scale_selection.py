"""How fast `select_scale` runs, and how close it comes to trying every scale."""

import argparse
import time
from collections.abc import Callable

import numpy as np

import lowbit


def brute_force_mse(x: np.ndarray) -> float:
    """The lowest error of a real round trip, over both default formats and every scale."""
    errors = [
        np.mean((lowbit.from_fp8(lowbit.to_fp8(x, name, scale), np.float64, -scale) - x) ** 2)
        for name in ("e4m3fnuz", "e5m2fnuz")
        for scale in range(-31, 32)
    ]
    return float(np.nanmin(errors))


def best_seconds(function: Callable[[np.ndarray], object], x: np.ndarray) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        function(x)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=2_000_000)
    count = parser.parse_args().values
    rng = np.random.default_rng(0)
    print("| Data | select_scale, million values/s | Error over brute force | to_fp8, million values/s |")
    print("|---|---|---|---|")
    for name, values in {"normal": rng.normal(size=count), "log-normal": rng.lognormal(0, 2, count)}.items():
        for dtype in ("float16", "float32", "float64"):
            x = values.astype(dtype)
            select, cast = (count / best_seconds(f, x) / 1e6 for f in (lowbit.select_scale, lowbit.to_fp8))
            ratio = lowbit.select_scale(x).mse / brute_force_mse(x)
            print(f"| {name}, {dtype} | {select:.0f} | {ratio:.6f} | {cast:.0f} |", flush=True)


if __name__ == "__main__":
    main()
