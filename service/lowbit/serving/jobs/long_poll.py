"""Callers waiting for jobs to finish. One periodic query finds the jobs that other servers finished."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from operator import methodcaller

from lowbit.serving.jobs.db.client import DatabaseClient
from lowbit.serving.telemetry.logs import ErrorLog

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class LongPolls:
    def __init__(self, db: DatabaseClient, is_stopping: Callable[[], bool]) -> None:
        self._db = db
        self._errors = ErrorLog(_log, "Cannot look for finished jobs")
        self._is_stopping = is_stopping
        self._waiting: dict[str, set[asyncio.Future[None]]] = {}
        self._polling: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watching(self, job_id: str, seconds: float) -> Iterator[asyncio.Future[None]]:
        """Yields a future that is done when the job finishes, the time is up, or the server is stopping."""
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, _wake, woken)
        self._waiting.setdefault(job_id, set()).add(woken)
        if self._polling is None or self._polling.done():
            self._polling = loop.create_task(self._poll())
        try:
            yield woken
        finally:
            timer.cancel()
            self._waiting[job_id].discard(woken)
            if not self._waiting[job_id]:
                del self._waiting[job_id]

    def wake(self, job_id: str) -> None:
        for woken in self._waiting.get(job_id, ()):
            _wake(woken)

    async def _poll(self) -> None:
        while self._waiting:
            await asyncio.sleep(_POLL_SECONDS)
            ids, unfinished = list(self._waiting), set[str]()
            if ids and not self._is_stopping():
                unfinished = set(ids)  # after an error: the database may be back before their time is up
                with self._errors.catching(Exception):
                    unfinished = await self._db.store(methodcaller("unfinished_among", ids))
            for job_id in set(ids) - unfinished:
                self.wake(job_id)


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
