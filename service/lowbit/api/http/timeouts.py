"""One timer for all requests. Most finish before they need a timeout or a watcher, and never pay for one."""

import asyncio
from collections.abc import Callable

_PERIOD_SECONDS = 0.02


class SlowAlarm:
    """Calls each callback once, one to two periods after it was added, unless it has been discarded."""

    def __init__(self) -> None:
        self._new: set[Callable[[], None]] = set()
        self._old: set[Callable[[], None]] = set()
        self._ticking = False

    def add(self, callback: Callable[[], None]) -> None:
        self._new.add(callback)
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(_PERIOD_SECONDS, self._tick)

    def discard(self, callback: Callable[[], None]) -> None:
        self._new.discard(callback)
        self._old.discard(callback)

    def _tick(self) -> None:
        due, self._old, self._new = self._old, self._new, set()
        self._ticking = bool(self._old)
        if self._ticking:
            asyncio.get_running_loop().call_later(_PERIOD_SECONDS, self._tick)
        for callback in due:
            callback()
