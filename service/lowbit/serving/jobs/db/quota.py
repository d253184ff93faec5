"""The limit on the bytes of finished jobs. Nothing is deleted early to keep it: new work is refused."""

import time
from collections import Counter

import sqlalchemy as sql

from lowbit.serving.errors import QueueFullError
from lowbit.serving.jobs.db.schema import jobs
from lowbit.serving.jobs.records import UNFINISHED

_RECOUNT_SECONDS = 1.0
_SMALL_SHARE = 1 / 16
_ACCEPTED_JOBS_FACTOR = 2


class ResultQuota:
    """A model with a small share of the results is never held up, so that others cannot lock it out."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes: Counter[str] = Counter()  # by model; counting for every job would be slow
        self._recount_at = 0.0

    def check_new_job(self, connection: sql.Connection, model_name: str) -> None:
        if not self._has_room(connection, model_name, self._max_bytes):
            raise QueueFullError(
                f"Finished jobs hold {self._bytes.total()} bytes; free the results that you have fetched with"
                " DELETE /v2/jobs/ID/result, wait until they expire, or raise --max-results-bytes."
            )

    def may_start(self, connection: sql.Connection, model_name: str) -> bool:
        """Accepted jobs go on past the limit, but not without end: a tiny one can have a huge result."""
        return self._has_room(connection, model_name, _ACCEPTED_JOBS_FACTOR * self._max_bytes)

    def charge(self, model_name: str, size_bytes: int) -> None:
        """Counts this server's own change until the next recount."""
        self._bytes = self._bytes + Counter({model_name: size_bytes})  # not in place: threads read it

    def _has_room(self, connection: sql.Connection, model_name: str, max_bytes: int) -> bool:
        if time.monotonic() >= self._recount_at:
            self._recount_at = time.monotonic() + _RECOUNT_SECONDS
            totals = sql.select(jobs.c.model_name, sql.func.sum(jobs.c.size_bytes))
            finished = jobs.c.state.not_in(UNFINISHED)
            rows = connection.execute(totals.where(finished).group_by(jobs.c.model_name))
            self._bytes = Counter({name: int(size_bytes) for name, size_bytes in rows})
        return self._bytes.total() < max_bytes or self._bytes[model_name] < _SMALL_SHARE * self._max_bytes
