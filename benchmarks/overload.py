"""Throughput and recovery at five times capacity, and the time to refuse a gigabyte. Needs an idle machine.

It drives the soak tests' scenarios, so tests/ must be on PYTHONPATH. It exits with 1 if a target is missed.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tables
from soak import overload

Figure = tuple[str, float, str, float]
"""Its name and value, and whether that must be over or under a target."""


def flood_figures(folder: Path, callers: str) -> Iterator[Figure]:
    patience_seconds, parameters, _ = overload.CALLERS[callers]
    with overload.slow_server(folder) as server:
        rounds = overload.flood_rounds(server, patience_seconds, parameters)
    kept = sum(each.flooded_a_second for each in rounds) / sum(each.peak_a_second for each in rounds)
    lateness = max(each.flood_seconds for each in rounds) / overload.SECONDS
    name = f"Callers {callers}"
    yield f"{name}: throughput, as a share of the peak", kept, "over", 0.8
    yield f"{name}: time to send the flood, over its plan", lateness, "under", 1.1
    yield f"{name}: seconds to recover", max(each.recovery_seconds for each in rounds), "under", 1
    yield f"{name}: latency afterwards, over that before", max(each.slowdown for each in rounds), "under", 2


def gigabyte_figures(folder: Path) -> Iterator[Figure]:
    for form in overload.GIGABYTE_FORMS:
        with overload.slow_server(folder) as server:
            answer, seconds = overload.send_gigabyte(server, form)
        answer.expect(413, "too_large")
        yield f"Seconds to refuse a gigabyte, {form}", seconds, "under", 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", nargs="*", choices=overload.CALLERS, default=list(overload.CALLERS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = [each for callers in arguments.callers for each in flood_figures(Path(folder), callers)]
        figures += gigabyte_figures(Path(folder))
    rows = [
        {"Figure": name, "Value": f"{value:.2f}", "Target": f"{side} {target}"}
        for name, value, side, target in figures
    ]
    print(f"{tables.table(rows)}\n\n{tables.describe_machine()}.")
    if missed := [
        name for name, x, side, target in figures if not (x > target if side == "over" else x < target)
    ]:
        raise SystemExit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
