"""A job's running time, which is what its timeout limits."""

from dataclasses import dataclass


@dataclass(slots=True)
class JobClock:
    """Counts the time in which a worker has any of the job's requests, and not their time in the queue."""

    limit_seconds: float
    seconds: float = 0.0
    _counted_until: float = 0.0

    def count(self, started_at: float, now: float) -> None:
        """Adds a stretch on a worker, less any part that has been counted, as for a piece beside it."""
        self.seconds += now - max(started_at, self._counted_until)
        self._counted_until = now

    @property
    def is_up(self) -> bool:
        return self.seconds >= self.limit_seconds
