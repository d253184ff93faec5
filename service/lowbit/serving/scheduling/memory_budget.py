"""Shares the machine's or container's memory among the runs and the large replies of all models."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Hashable
from weakref import WeakValueDictionary

import numpy as np

from lowbit.runtime.batching import Tensors
from lowbit.runtime.quota import cpu_quota, memory_quota
from lowbit.serving.errors import QueueFullError
from lowbit.workers.memory import largest_share_bytes

_LEAST_RUN_BYTES = 32 << 20
_LARGE_REPLY_BYTES = 16 << 20
_REFRESH_SECONDS = 1.0


class MemoryBudget:
    """Ordinary runs share a quarter of memory, and large replies an eighth. One large run may take half."""

    def __init__(self, max_worker_bytes: int | None) -> None:
        """With ``max_worker_bytes``, every run may take that much instead."""
        self.max_worker_bytes = max_worker_bytes
        self.most_bytes = max_worker_bytes or memory_quota().total_bytes // 2
        """No run ever gets more."""
        self.large_run = asyncio.Lock()
        """Held from when a large run is queued until its worker has finished or died."""
        self._large_read = asyncio.Lock()
        self._cpus = cpu_quota()
        self._max_reply_bytes = memory_quota().total_bytes // 8
        self._replies = WeakValueDictionary[int, np.ndarray]()
        self._result_bytes: dict[Hashable, int] = {}
        self._shared_bytes = 0
        self._stale_at = 0.0

    def ordinary_bytes(self, runs: int) -> int:
        """What a run may take while there are this many."""
        if self.max_worker_bytes is not None:
            return self.max_worker_bytes
        if (now := time.monotonic()) >= self._stale_at:
            self._shared_bytes, self._stale_at = largest_share_bytes() // 2, now + _REFRESH_SECONDS
        return max(_LEAST_RUN_BYTES, self._shared_bytes // max(runs, self._cpus))

    def large_bytes(self) -> int:
        return self.max_worker_bytes or max(_LEAST_RUN_BYTES, largest_share_bytes())

    @property
    def jobs_may_run(self) -> bool:
        """False while results wait to be stored, which can be far slower than computing them."""
        return not self._result_bytes or sum(self._result_bytes.values()) < self._max_reply_bytes // 2

    def count_result(self, job: Hashable, size_bytes: int) -> None:
        self._result_bytes[job] = size_bytes

    def forget_result(self, job: Hashable) -> None:
        self._result_bytes.pop(job, None)

    def has_room_for_reply(self, size_bytes: int) -> bool:
        """A lone reply always fits."""
        held_bytes = sum(array.nbytes for array in self._replies.values())
        return not held_bytes or held_bytes + size_bytes <= self._max_reply_bytes

    def admit_reply(self, outputs: Tensors, background: bool) -> None:
        """Counts a large reply, or raises QueueFullError. A job's is never refused."""
        if (size_bytes := sum(array.nbytes for array in outputs.values())) >= _LARGE_REPLY_BYTES:
            if not background:
                self._check_room_for_reply(size_bytes)
            self.count_reply(outputs)

    @contextlib.asynccontextmanager
    async def reading_reply(self, size_bytes: int) -> AsyncIterator[None]:
        """Large stored results are read one at a time. Raises QueueFullError if one would not be admitted."""
        if size_bytes < _LARGE_REPLY_BYTES:
            yield
            return
        async with self._large_read:
            self._check_room_for_reply(size_bytes)
            yield

    def count_reply(self, outputs: Tensors) -> None:
        """The outputs count until they are freed, which is when they have been sent or stored."""
        for array in outputs.values():
            owner = array.base if isinstance(array.base, np.ndarray) else array
            self._replies[id(owner)] = owner

    def _check_room_for_reply(self, size_bytes: int) -> None:
        if not self.has_room_for_reply(size_bytes):
            raise QueueFullError(
                f"The server has no memory for a reply of {size_bytes} bytes until it has sent other"
                " large ones; retry shortly, or ask for less."
            )
