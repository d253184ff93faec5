"""One model's worker pool: starts, restarts, adds and stops workers. It knows nothing of requests."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from lowbit.errors import BundleError
from lowbit.workers.forking import ForkServer
from lowbit.workers.messages import Failure, Load, Ready, Results, UseVariables
from lowbit.workers.process import Worker

_log = logging.getLogger(__name__)

_FAILURES_UNTIL_DOWN = 5
_STEADY_AFTER_SECONDS = 10.0
_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 30.0


@dataclass(frozen=True)
class PoolConfig:
    label: str
    load: Load
    min_workers: int
    max_workers: int
    idle_seconds: float
    load_timeout_seconds: float


class PoolListener(Protocol):
    def on_worker_ready(self) -> None: ...
    def on_results(self, worker: Worker, results: Results) -> None: ...
    def on_worker_lost(self, worker: Worker) -> None: ...
    def on_pool_down(self) -> None: ...


class Pool:
    def __init__(self, config: PoolConfig, listener: PoolListener, fork_server: ForkServer) -> None:
        self.config = config
        self.ready: set[Worker] = set()
        self.deaths = 0
        self.stalled = 0
        """Workers that may be stuck. The pool may grow past its size by this many."""
        self.down_reason: str | None = None
        """Set while workers keep dying. The pool goes on trying, and clears it when one loads."""
        self.reason_not_to_batch: str | None = None
        """What the workers found as they loaded the model; see ``Ready``."""
        self._listener = listener
        self._fork_server = fork_server
        self._loop = asyncio.get_running_loop()
        self._workers: dict[Worker, asyncio.Task[None]] = {}  # ready, starting or being reaped
        self._connected: set[Worker] = set()
        self._idle: list[Worker] = []  # a stack, so that spare workers stay idle and can be let go
        self._variables = UseVariables({})
        self._started: asyncio.Future[None] = self._loop.create_future()
        self._stopping = False
        self._failures = 0  # in a row, with no step answered between them
        self._grow_after = 0.0
        self._restart_timer: asyncio.TimerHandle | None = None
        self._shrink_timer: asyncio.TimerHandle | None = None

    async def start(self) -> None:
        """Returns once the first workers are warm. Raises BundleError if one will not load."""
        self._replenish()
        await self._started

    async def stop(self) -> None:
        self._stopping = True
        for timer in (self._restart_timer, self._shrink_timer):
            if timer is not None:
                timer.cancel()
        for worker in self._workers:
            worker.dismiss()
        await asyncio.gather(*self._workers.values())

    @property
    def variables(self) -> Mapping[str, str]:
        """The files of the written variables that a step sent now would use."""
        return self._variables.paths

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def acquire(self) -> Worker:
        return self._idle.pop()

    def release(self, worker: Worker) -> None:
        self._failures = 0
        if len(self.ready) > self.config.max_workers and self._surplus() > 0:
            worker.dismiss()
        if not worker.dismissed:
            worker.idle_since = time.monotonic()
            self._idle.append(worker)

    def grow(self) -> None:
        """Adds a worker, unless the pool is full, is already starting one, or has just failed to."""
        if (
            self.config.min_workers <= len(self.ready) == len(self._workers)
            and self._surplus() < 0
            and time.monotonic() >= self._grow_after
        ):
            self._add()

    async def use_variables(self, paths: Mapping[str, str]) -> None:
        """Switches all later steps to these variable files, and waits until no worker needs the old ones."""
        self._variables = UseVariables(dict(paths))
        await asyncio.gather(*[worker.ask(self._variables) for worker in self._connected])

    def _surplus(self) -> int:
        return sum(not worker.dismissed for worker in self.ready) - self.config.max_workers - self.stalled

    def _replenish(self) -> None:
        self._restart_timer = None
        for _ in range(self.config.min_workers - len(self._workers)):
            self._add()

    def _add(self) -> None:
        if not self._stopping:
            worker = Worker(self._listener.on_results)
            self._workers[worker] = self._loop.create_task(self._supervise(worker))

    async def _supervise(self, worker: Worker) -> None:
        refusal = await self._load(worker)
        if refusal is None and not worker.closed.is_set():
            await self._serve(worker)
        else:
            self._grow_after = time.monotonic() + _STEADY_AFTER_SECONDS
        self._connected.discard(worker)
        ending = await worker.reap()
        del self._workers[worker]
        if self._stopping:
            return
        if worker.dismissed:
            self._replenish()
        else:
            self._record_failure(refusal or f"Worker {worker.pid} {ending}.")

    async def _load(self, worker: Worker) -> str | None:
        """Starts a worker and loads the model. Returns the reason if that failed."""
        try:
            async with asyncio.timeout(self.config.load_timeout_seconds):
                await worker.spawn(self._fork_server)
                self._connected.add(worker)
                loaded, _ = await asyncio.gather(worker.ask(self.config.load), worker.ask(self._variables))
        except TimeoutError:
            return f"Loading took over {self.config.load_timeout_seconds:g} s; raise --load-timeout-seconds."
        except OSError as error:
            return f"Cannot start a worker: {error}."
        if isinstance(loaded, Ready):
            self.reason_not_to_batch = loaded.reason_not_to_batch
        return loaded.message if isinstance(loaded, Failure) else None

    async def _serve(self, worker: Worker) -> None:
        joined = worker.idle_since = time.monotonic()
        self.ready.add(worker)
        self._idle.append(worker)
        self.down_reason = None
        if not self._started.done() and len(self.ready) >= self.config.min_workers:
            self._started.set_result(None)
        if self._shrink_timer is None:
            self._shrink()
        self._listener.on_worker_ready()

        await worker.closed.wait()
        self.ready.remove(worker)
        if worker in self._idle:
            self._idle.remove(worker)
        if time.monotonic() - joined > _STEADY_AFTER_SECONDS:
            self._failures = 0
        self._listener.on_worker_lost(worker)

    def _record_failure(self, reason: str) -> None:
        if not self._started.done():
            self._started.set_exception(BundleError(reason))
            return
        self.deaths += 1
        self._failures += 1
        _log.warning("Lost a worker of %s: %s", self.config.label, reason)
        if self._failures >= _FAILURES_UNTIL_DOWN and not self.ready:
            self.down_reason = reason
            self._listener.on_pool_down()
        if self._restart_timer is None:
            backoff_seconds = _FIRST_BACKOFF_SECONDS * (2 ** min(self._failures - 1, 16) - 1)
            self._restart_timer = self._loop.call_later(
                min(backoff_seconds, _MAX_BACKOFF_SECONDS), self._replenish
            )

    def _shrink(self) -> None:
        self._shrink_timer = None
        spare = sum(not worker.dismissed for worker in self.ready) - self.config.min_workers
        idle_before = time.monotonic() - self.config.idle_seconds
        while spare > 0 and self._idle and self._idle[0].idle_since <= idle_before:
            self._idle.pop(0).dismiss()
            spare -= 1
        if spare > 0 and not self._stopping:
            self._shrink_timer = self._loop.call_later(self.config.idle_seconds / 4, self._shrink)
