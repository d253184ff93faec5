"""Background tasks that are supervised: an error is logged and counted, and harms no other task."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from lowbit.serving.telemetry.logs import ErrorLog

_log = logging.getLogger(__name__)


class Background:
    def __init__(self) -> None:
        self.errors: Counter[str] = Counter()
        """How many errors each kind of task has had."""
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, kind: str, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """Runs ``work`` once."""
        task = asyncio.create_task(self._attempt(kind, lambda: work, _error_log(kind)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # in case it was cancelled before it began
        return task

    def repeat(self, kind: str, step: Callable[[], Awaitable[object]], seconds: float) -> None:
        """Runs ``step`` now, and again ``seconds`` after each time that it ends or fails."""

        async def loop() -> None:
            errors = _error_log(kind)
            while True:
                await self._attempt(kind, step, errors)
                await asyncio.sleep(seconds)

        self.spawn(kind, loop())

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def _attempt(self, kind: str, step: Callable[[], Awaitable[object]], errors: ErrorLog) -> None:
        with errors.catching(Exception):
            await step()
            return
        self.errors[kind] += 1


def _error_log(kind: str) -> ErrorLog:
    return ErrorLog(_log, f"The background task {kind} failed")
