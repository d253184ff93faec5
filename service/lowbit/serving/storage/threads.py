"""Threads for disk work that recurs. A stalled volume can hold these few, but none that requests need."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_Result = TypeVar("_Result")

_THREADS = ThreadPoolExecutor(4, "lowbit-disk")


async def in_disk_thread(work: Callable[_P, _Result], *args: _P.args, **keywords: _P.kwargs) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, partial(work, *args, **keywords))


class Scanner(Generic[_Result]):
    """Runs one scan at a time, in a thread of its own. Callers who arrive during a scan share the next."""

    def __init__(self, scan: Callable[[], _Result]) -> None:
        self._scan = scan
        self._thread = ThreadPoolExecutor(1, "lowbit-scan")
        self._latest: Future[_Result] | None = None

    async def __call__(self) -> _Result:
        """The result of a scan that began after this call."""
        if self._latest is None or self._latest.running() or self._latest.done():
            self._latest = self._thread.submit(self._scan)
        return await asyncio.shield(asyncio.wrap_future(self._latest))
