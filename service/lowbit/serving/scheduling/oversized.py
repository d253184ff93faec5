"""Runs a request that did not fit in an ordinary run's memory.

Independent rows run in pieces, which take turns in the queue with other requests. What cannot be divided runs
with the most memory that the server can spare, which one run at a time may have.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors
from lowbit.serving.scheduling.batcher import Request
from lowbit.serving.scheduling.memory_budget import MemoryBudget
from lowbit.workers.messages import refuse_large_output
from lowbit.workers.pool import Pool

_PIECE_SECONDS = 0.25
_MOST_GROWTH = 8  # from one piece to the next
_POLL_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class Attempt(Request):
    """One run for an oversized request. Its reply is empty if it did not fit either."""

    large_bytes: int | None = None
    """For a large run, the memory that it may take."""
    least_bytes: int = 0
    """If it did not fit, the least that it needs."""
    run_seconds: float = 0.0


class Scheduler(Protocol):
    pool: Pool

    def submit(self, request: Request) -> None: ...
    def is_running(self, request: Request) -> bool: ...


class OversizedRun:
    def __init__(self, request: Request, scheduler: Scheduler, budget: MemoryBudget) -> None:
        self._request = request
        self._scheduler = scheduler
        self._budget = budget

    async def whole(self, least_bytes: int = 0) -> Tensors:
        outputs = await self._run_large(self._request.feeds, least_bytes)
        self._budget.admit_reply(outputs, self._request.background)
        return outputs

    async def in_pieces(self) -> Tensors:
        """Starts with one row, and grows the pieces while they are quick and fit."""
        feeds = self._request.feeds
        rows = most_rows = len(next(iter(feeds.values())))
        outputs: Tensors = {}
        variables, done, count = None, 0, 1
        while done < rows:
            count = min(count, most_rows, rows - done)
            attempt = self._attempt({name: value[done : done + count] for name, value in feeds.items()})
            part = await self._run(attempt)
            if not part and count > 1:
                most_rows = count // 2
                continue
            part = part or await self._run_large(attempt.feeds, attempt.least_bytes)
            outputs = outputs or await self._allocate(part, rows)
            if done and self._request.variables != variables:  # all rows must see the same values
                done = 0
                continue
            variables = self._request.variables
            if any(value.shape != (count, *outputs[name].shape[1:]) for name, value in part.items()):
                return await self.whole()
            for name, value in part.items():
                outputs[name][done : done + count] = value
            done += count
            count = max(1, int(count * min(_MOST_GROWTH, _PIECE_SECONDS / max(attempt.run_seconds, 1e-9))))
        return outputs

    async def _allocate(self, first_row: Tensors, rows: int) -> Tensors:
        max_bytes = self._scheduler.pool.config.load.max_output_bytes
        for name, value in first_row.items():
            if value.nbytes * rows > max_bytes:
                raise InferenceError(refuse_large_output(name, value.nbytes * rows, max_bytes).message)
        while not self._budget.has_room_for_reply(rows * sum(value.nbytes for value in first_row.values())):
            await asyncio.sleep(_POLL_SECONDS)
        outputs = {name: np.empty((rows, *value.shape[1:]), value.dtype) for name, value in first_row.items()}
        self._budget.count_reply(outputs)
        return outputs

    async def _run_large(self, feeds: Tensors, least_bytes: int) -> Tensors:
        if least_bytes > self._budget.most_bytes:  # so there is no point in waiting for a turn
            raise self._refusal(self._budget.most_bytes)
        attempt = self._attempt(feeds)
        async with self._large_turn():
            attempt.large_bytes = size_bytes = self._budget.large_bytes()
            try:
                if outputs := await self._run(attempt):
                    return outputs
            finally:
                while self._scheduler.is_running(attempt):  # its caller has gone, but its memory has not
                    await asyncio.sleep(_POLL_SECONDS)
        raise self._refusal(size_bytes)

    @contextlib.asynccontextmanager
    async def _large_turn(self) -> AsyncIterator[None]:
        """A job lets its turn pass while results wait to be stored."""
        while True:
            async with self._budget.large_run:
                await asyncio.sleep(0)  # so that the last run's job counts its result
                if not self._request.background or self._budget.jobs_may_run:
                    yield
                    return
            await asyncio.sleep(_POLL_SECONDS)

    def _refusal(self, size_bytes: int) -> InferenceError:
        shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in self._request.feeds.items())
        return InferenceError(
            f"The worker ran out of memory: inputs {shapes or 'of this call'} need over"
            f" {size_bytes / 1e6:.0f} MB; send smaller inputs, or give the server more memory or a higher"
            " --max-worker-memory-bytes."
        )

    def _attempt(self, feeds: Tensors) -> Attempt:
        whole = self._request
        return Attempt(
            feeds,
            whole.outputs,
            asyncio.Future(),
            time.monotonic(),
            whole.deadline,
            whole.background,
            whole.piece,
            whole.clock,
            rows=whole.rows if whole.piece else 1,
        )

    async def _run(self, attempt: Attempt) -> Tensors:
        self._scheduler.submit(attempt)
        outputs = await attempt.reply
        self._request.variables = attempt.variables
        return outputs
