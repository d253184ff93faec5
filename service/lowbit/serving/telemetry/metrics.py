"""One model version's counts and timings. Only the event loop touches them, so they take no locks."""

import time
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lowbit.serving.telemetry.stages import StageTotals

SUCCESS = "success"
RECENT_SECONDS = 10

_SECONDS_BOUNDS = (*(round(m * 10.0**e, 6) for e in range(-4, 2) for m in (1, 2.5, 5)), 120.0)
_ROWS_BOUNDS = tuple(float(2**power) for power in range(10))


class Distribution:
    """A histogram of all values, and for exact percentiles, those of the 10 seconds up to the latest."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0
        self._recent: dict[int, array[float]] = {}  # by the second in which they came

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value
        second = int(time.monotonic())
        if second not in self._recent:
            self._recent = {at: kept for at, kept in self._recent.items() if at > second - RECENT_SECONDS}
            self._recent[second] = array("d")
        self._recent[second].append(value)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def percentiles(self, ranks: Sequence[float]) -> list[float]:
        if not self._recent:
            return []
        return [float(value) for value in np.percentile(np.concatenate([*self._recent.values()]), ranks)]


class ModelMetrics:
    def __init__(self) -> None:
        self.outcomes = Counter({SUCCESS: 0})
        self.job_outcomes = Counter({SUCCESS: 0})
        self.failures_in_a_row = 0
        self._last_failure = ("", 0.0)  # its code, and when it was
        self.request_seconds = Distribution(_SECONDS_BOUNDS)
        self.queue_seconds = Distribution(_SECONDS_BOUNDS)
        self.compute_seconds = Distribution(_SECONDS_BOUNDS)
        self.batch_rows = Distribution(_ROWS_BOUNDS)
        self.stages = StageTotals()
        self.failed_seconds = 0.0
        self.inferred_rows = 0
        self.last_request_epoch_seconds = 0.0
        self.batches_by_rows: Counter[int] = Counter()
        self.batch_seconds_by_rows: defaultdict[int, float] = defaultdict(float)

    def record_request(self, outcome: str, seconds: float) -> None:
        """``outcome`` is SUCCESS or an error's code. Quick refusals stay out of the latency histogram."""
        self.outcomes[outcome] += 1
        self.last_request_epoch_seconds = time.time()
        self._track_failures(outcome)
        if outcome == SUCCESS:
            self.request_seconds.observe(seconds)
        else:
            self.failed_seconds += seconds

    def record_job(self, outcome: str) -> None:
        self.job_outcomes[outcome] += 1
        self._track_failures(outcome)

    def record_batch(self, rows: int, seconds: float) -> None:
        self.batch_rows.observe(rows)
        self.batches_by_rows[rows] += 1
        self.batch_seconds_by_rows[rows] += seconds

    def describe_failures(self) -> dict[str, object] | None:
        """The requests and jobs that have failed since one last succeeded, if any."""
        if not self.failures_in_a_row:
            return None
        code, when = self._last_failure
        age = round(time.monotonic() - when, 3)
        return {"count": self.failures_in_a_row, "last_code": code, "seconds_ago": age}

    def _track_failures(self, outcome: str) -> None:
        if outcome == SUCCESS:
            self.failures_in_a_row = 0
        else:
            self.failures_in_a_row += 1
            self._last_failure = (outcome, time.monotonic())
