"""One model version's counts and timings. Only the event loop touches them, so they take no locks."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

import numpy as np

SUCCESS = "success"
RECENT_VALUES = 2048

_SECONDS_BOUNDS = (*(round(m * 10.0**e, 6) for e in range(-4, 2) for m in (1, 2.5, 5)), 120.0)
_ROWS_BOUNDS = tuple(float(2**power) for power in range(10))


class Distribution:
    """A histogram of all values, and the latest of them for exact percentiles."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0
        self._recent: deque[float] = deque(maxlen=RECENT_VALUES)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value
        self._recent.append(value)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def percentiles(self, ranks: Sequence[float]) -> list[float]:
        return [float(value) for value in np.percentile(self._recent, ranks)] if self._recent else []


class ModelMetrics:
    def __init__(self) -> None:
        self.outcomes = Counter({SUCCESS: 0})
        self.request_seconds = Distribution(_SECONDS_BOUNDS)
        self.queue_seconds = Distribution(_SECONDS_BOUNDS)
        self.compute_seconds = Distribution(_SECONDS_BOUNDS)
        self.batch_rows = Distribution(_ROWS_BOUNDS)
        self.failed_seconds = 0.0
        self.inferred_rows = 0
        self.last_request_epoch_seconds = 0.0
        self.batches_by_rows: Counter[int] = Counter()
        self.batch_seconds_by_rows: defaultdict[int, float] = defaultdict(float)

    def record_request(self, outcome: str, seconds: float) -> None:
        """``outcome`` is SUCCESS or an error's code. Quick refusals stay out of the latency histogram."""
        self.outcomes[outcome] += 1
        self.last_request_epoch_seconds = time.time()
        if outcome == SUCCESS:
            self.request_seconds.observe(seconds)
        else:
            self.failed_seconds += seconds

    def record_batch(self, rows: int, seconds: float) -> None:
        self.batch_rows.observe(rows)
        self.batches_by_rows[rows] += 1
        self.batch_seconds_by_rows[rows] += seconds
