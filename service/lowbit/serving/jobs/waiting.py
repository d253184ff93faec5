"""Long polls. A job that ends here wakes them at once; one query for all of them finds the others."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from lowbit.errors import LowbitError
from lowbit.serving.jobs.gateway import Gateway

if TYPE_CHECKING:
    from lowbit.serving.jobs.store import JobStore

_POLL_SECONDS = 0.2
_IDS_AT_ONCE = 5000


class Waiters:
    def __init__(self, gateway: Gateway, is_stopping: Callable[[], bool]) -> None:
        self._gateway = gateway
        self._is_stopping = is_stopping
        self._waiting: dict[str, set[asyncio.Future[None]]] = {}
        self._polling: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def watching(self, job_id: str, seconds: float) -> Iterator[asyncio.Future[None]]:
        """The future is done when the job has finished, the time is up, or the server begins to stop."""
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
                try:
                    unfinished = await self._gateway.store(partial(_unfinished, ids))
                except LowbitError:
                    continue  # the database may be back before their time is up
            for job_id in set(ids) - unfinished:
                self.wake(job_id)


def _unfinished(ids: list[str], store: "JobStore") -> set[str]:
    groups = (ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE))
    return set(itertools.chain.from_iterable(map(store.unfinished_among, groups)))


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
