"""Interleaved timing. Peers take short turns, so that a change in the machine's load hits all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

_SETTLE_SECONDS = 0.02  # Lets the threads of the previous turn stop spinning.
_LONG_CALL_SECONDS = 0.2  # Beside this, refilling the caches takes no time to speak of.


def take_turn(calls: Sequence[Callable[[], object]], seconds: float) -> float:
    """The median seconds of a call, cycling through `calls` for about `seconds` after one warm-up cycle."""
    start = time.perf_counter()
    for call in calls:
        call()
    if (first := (time.perf_counter() - start) / len(calls)) > max(seconds, _LONG_CALL_SECONDS):
        return first
    times: list[float] = []
    while sum(times) < seconds or not times:
        for call in calls:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """What each peer's turn returned in each round. The order rotates from round to round."""
    names = list(turns)
    results: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_SETTLE_SECONDS)
            results[name].append(turns[name]())
    return results


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median, over rounds, of the ratio within a round."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))
