"""Moves one model's requests from its queue to its workers, and answers each exactly once."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from lowbit.errors import InferenceError, LowbitError
from lowbit.runtime.batching import Tensors
from lowbit.runtime.quota import cpu_quota
from lowbit.serving.errors import DeadlineError, InternalError, NotReadyError, WorkerCrashError
from lowbit.serving.scheduling.batcher import Batcher, Request
from lowbit.serving.scheduling.memory_budget import MemoryBudget
from lowbit.serving.scheduling.oversized import Attempt, OversizedRun
from lowbit.serving.settings import WorkerSettings
from lowbit.serving.telemetry.metrics import ModelMetrics
from lowbit.workers.forking import ForkServer
from lowbit.workers.messages import Batch, BatchResult, Failure, OutOfMemory, Results, Step
from lowbit.workers.pool import Pool, PoolConfig
from lowbit.workers.process import Worker

_log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.05
_CHECKS_BEFORE_GROWING = 3
_SPIN_SECONDS = 0.0003
_LEAST_SECONDS_FOR_A_LARGE_REPLY = 0.001
_LEAST_STALL_SECONDS = 0.25
_STALL_IN_USUAL_RUNS = 3
_USUAL_RUN_WEIGHT = 1 / 8  # of the latest batch, in the moving average


@dataclass(slots=True)
class _Assignment:
    batches: deque[list[Request]]
    next_started_at: float
    """When the first of the unanswered batches began, as near as the server can tell."""
    variables: Mapping[str, str]
    hedged: bool = False
    """Its requests were queued again, in case the worker is stuck. The first answer to each counts."""

    def requests(self) -> Iterator[Request]:
        return chain.from_iterable(self.batches)

    def count_job_time(self, now: float) -> None:
        for request in self.requests():
            if request.clock:
                request.clock.count(self.next_started_at, now)


@dataclass(frozen=True)
class Host:
    """What the dispatchers of one server share."""

    memory: MemoryBudget
    fork_server: ForkServer = field(default_factory=ForkServer)
    active: set["Dispatcher"] = field(default_factory=set)
    """At least those that have work."""


class Dispatcher:
    def __init__(
        self,
        config: PoolConfig,
        batcher: Batcher,
        settings: WorkerSettings,
        metrics: ModelMetrics,
        host: Host,
    ) -> None:
        self.pool = Pool(config, self, host.fork_server)
        self._batcher = batcher
        self._stuck_seconds = settings.stuck_seconds
        self._metrics = metrics
        self._active = host.active
        self._memory = host.memory
        self._spare_cpus = cpu_quota() - 1 if settings.threads is None and settings.workers is None else 0
        self._loop = asyncio.get_running_loop()
        self._assignments: dict[Worker, _Assignment] = {}
        self._oversized: dict[Request, asyncio.Task[None]] = {}
        self._running_requests = 0
        self._last_was_quick = False
        self._usual_run_seconds = 0.0
        self._dispatch_due = False
        self._results_are_counted = True
        self._checking = False  # only while there is work, so that an idle model uses no CPU
        self._checks_with_waiters = 0

    @property
    def queued(self) -> int:
        return len(self._batcher)

    @property
    def busy_workers(self) -> int:
        return len(self._assignments)

    @property
    def busy(self) -> bool:
        return any(not request.reply.done() for request in self._requests())

    def is_running(self, request: Request) -> bool:
        return any(request in assignment.requests() for assignment in self._assignments.values())

    def submit(self, request: Request) -> None:
        if isinstance(request, Attempt) and request.large_bytes:
            self._batcher.retry(request)  # in a step of its own, and soon, since others wait for its turn
        else:
            self._batcher.add(request)
        if not self._dispatch_due and self.pool.has_idle:
            # At the end of this turn of the loop, so that requests that were read together run together.
            self._dispatch_due = True
            self._loop.call_soon(self._dispatch)
        if not self._checking:
            self._checking = True
            self._active.add(self)
            self._loop.call_later(_CHECK_SECONDS, self._check_progress)

    def fail_all(self, reason: str) -> None:
        for request in self._requests():
            _fail(request, NotReadyError(reason))
        self._batcher.drop_finished()

    def on_worker_ready(self) -> None:
        self._dispatch()

    def on_results(self, worker: Worker, results: Results) -> None:
        assignment = self._assignments[worker]
        background = assignment.batches[0][0].background
        if background:
            assignment.count_job_time(time.monotonic())
        for result in results.batches:
            self._answer(assignment.batches.popleft(), result, assignment)
            self._usual_run_seconds += (result.compute_seconds - self._usual_run_seconds) * _USUAL_RUN_WEIGHT
            assignment.next_started_at += result.compute_seconds
            self._last_was_quick = result.compute_seconds < _SPIN_SECONDS
        if not assignment.batches:
            del self._assignments[worker]
            self.pool.release(worker)
            if background:
                self._results_are_counted = False
                self._loop.call_soon(self._after_jobs_count_results)
            else:
                self._dispatch()

    def _after_jobs_count_results(self) -> None:
        self._results_are_counted = True
        self._dispatch()

    def on_worker_lost(self, worker: Worker) -> None:
        assignment = self._assignments.pop(worker, None)
        requests = list(assignment.requests()) if assignment else []
        self._running_requests -= len(requests)
        for request in requests if assignment and not assignment.hedged else ():
            request.deaths += worker.read_everything and not worker.dismissed
            if request.deaths < 2:
                self._batcher.retry(request)
            else:
                message = (
                    "Two workers died running this request, perhaps for lack of memory; check its inputs."
                )
                _fail(request, WorkerCrashError(message))
        self._dispatch()

    def on_pool_down(self) -> None:
        message = f"The workers of {self.pool.config.label} keep dying; see the server's log."
        for request in self._requests():
            # A job would come back with its death forgotten, and could kill workers for ever.
            if not (request.background and request.deaths):
                _fail(request, NotReadyError(message))
        self._batcher.drop_finished()

    def _requests(self) -> Iterator[Request]:
        return chain(
            self._oversized, self._batcher, *(each.requests() for each in self._assignments.values())
        )

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self.pool.has_idle and (waiting := len(self._batcher)):
            # No worker takes more than its share, or the others would idle while it works through a backlog.
            share = -(-(waiting + self._running_requests) // len(self.pool.ready))
            step = self._batcher.take_step(share, self._results_are_counted and self._memory.jobs_may_run)
            if not step:
                return
            spare_threads = 0 if not self._spare_cpus or self._server_has_work() else self._spare_cpus
            worker = self.pool.acquire()
            self._assignments[worker] = _Assignment(deque(step), now := time.monotonic(), self.pool.variables)
            for request in step[0]:
                request.started_at = now
            self._running_requests += sum(map(len, step))
            batches = list(map(_as_message, step))
            worker.send(Step(batches, spare_threads, *self._memory_for(step[0][0])))
            if spare_threads and self._last_was_quick:
                self._spin(time.monotonic() + _SPIN_SECONDS)

    def _memory_for(self, first: Request) -> tuple[int, int, bool]:
        """What each run of a step may take, what its worker may keep afterwards, and whether it is large."""
        runs = 0
        for each in self._active:
            runs += len(each._assignments) or 1
        ordinary_bytes = self._memory.ordinary_bytes(runs)
        large_bytes = first.large_bytes if isinstance(first, Attempt) else None
        keep_bytes = self._memory.max_worker_bytes or ordinary_bytes // 2
        return large_bytes or ordinary_bytes, keep_bytes, bool(large_bytes)

    def _spin(self, until: float) -> None:
        """Busy-polls for a quick answer, since waking a sleeping CPU can take longer than a small model."""
        if self._assignments and time.monotonic() < until:
            os.sched_yield()
            self._loop.call_soon(self._spin, until)

    def _server_has_work(self) -> bool:
        return any(each._assignments or len(each._batcher) for each in self._active)

    def _answer(self, batch: list[Request], result: BatchResult, assignment: _Assignment) -> None:
        metrics, started_at = self._metrics, assignment.next_started_at
        self._running_requests -= len(batch)
        rows = 0
        for request, outcome in zip(batch, result.members, strict=True):
            rows += request.rows
            waited_seconds = started_at - request.queued_at
            metrics.queue_seconds.observe(waited_seconds)
            metrics.compute_seconds.observe(result.compute_seconds)
            request.started_at, request.ended_at = started_at, started_at + result.compute_seconds
            request.preprocess_seconds = result.preprocess_seconds
            if request.reply.done():
                self._batcher.note_late_answer(request, waited_seconds / max(result.compute_seconds, 1e-9))
            elif isinstance(outcome, Failure):
                _fail(request, (InferenceError if outcome.bad_input else InternalError)(outcome.message))
            elif isinstance(outcome, OutOfMemory):
                self._run_oversized(request, outcome)
            else:
                metrics.inferred_rows += request.rows
                request.variables = assignment.variables
                self._deliver(request, outcome, result.compute_seconds)
        metrics.record_batch(rows, result.compute_seconds)

    def _deliver(self, request: Request, outputs: Tensors, run_seconds: float) -> None:
        if isinstance(request, Attempt):
            request.run_seconds = run_seconds
        elif run_seconds > _LEAST_SECONDS_FOR_A_LARGE_REPLY:
            try:
                self._memory.admit_reply(outputs, request.background)
            except LowbitError as error:
                return _fail(request, error.with_traceback(None))
        request.reply.set_result(outputs)

    def _run_oversized(self, request: Request, outcome: OutOfMemory) -> None:
        if isinstance(request, Attempt):
            request.least_bytes = outcome.least_bytes
            request.reply.set_result({})
        elif request not in self._oversized:  # a second worker may have had it too
            run = OversizedRun(request, self, self._memory)
            work = run.in_pieces if outcome.divisible else partial(run.whole, outcome.least_bytes)
            task = self._loop.create_task(_settle(request, work))
            self._oversized[request] = task
            request.reply.add_done_callback(lambda _: task.cancel())
            task.add_done_callback(lambda _: self._oversized.pop(request))

    def _check_progress(self) -> None:
        """Enforces deadlines, kills stuck workers, and grows the pool while requests keep waiting."""
        self._checking = bool(self._assignments or len(self._batcher) or self._oversized)
        if self._checking:
            self._loop.call_later(_CHECK_SECONDS, self._check_progress)
        else:
            self._active.discard(self)
        now = time.monotonic()
        for assignment in self._assignments.values():
            assignment.count_job_time(now)
        for request in self._requests():
            # A cancelled request must not hold a worker until its distant deadline.
            if request.reply.cancelled() or (request.clock and request.clock.is_up):
                request.deadline = min(request.deadline, now)
            if request.deadline <= now and not request.reply.done():
                _fail(request, _deadline_error(request))
        self._batcher.drop_finished()

        for worker, assignment in self._assignments.items():
            if not worker.dismissed:
                self._check_worker(worker, assignment, now)
        self.pool.stalled = sum(assignment.hedged for assignment in self._assignments.values())
        self._dispatch()

        waiters = len(self._batcher) > 0 and not self.pool.has_idle
        self._checks_with_waiters = self._checks_with_waiters + 1 if waiters else 0
        if self._checks_with_waiters >= _CHECKS_BEFORE_GROWING:
            self.pool.grow()

    def _check_worker(self, worker: Worker, assignment: _Assignment, now: float) -> None:
        """Deals with a worker that may be stuck on a request whose caller has left or timed out.

        Nobody can tell which request of a batch is the slow one. So the worker is killed only once no caller
        waits for it, and until then those who do are given a second worker too.
        """
        requests = list(assignment.requests())
        waiting = [request for request in requests if not request.reply.done()]
        started_at = assignment.next_started_at
        if not waiting:
            overdue_at = started_at if assignment.hedged else min(request.deadline for request in requests)
            if now > max(started_at, overdue_at) + self._stuck_seconds:
                _log.warning(
                    "Killing worker %s of %s: stuck past a deadline", worker.pid, self.pool.config.label
                )
                worker.dismiss()
        elif len(waiting) < len(requests) and not assignment.hedged:
            half_time_left = (min(request.deadline for request in waiting) - started_at) / 2
            patience = max(
                min(self._stuck_seconds, half_time_left),
                _STALL_IN_USUAL_RUNS * self._usual_run_seconds,
                _LEAST_STALL_SECONDS,
            )
            if now > started_at + patience:
                assignment.hedged = True
                for request in waiting:
                    self._batcher.retry(request)


async def _settle(request: Request, run: Callable[[], Awaitable[Tensors]]) -> None:
    try:
        outputs = await run()
    except Exception as error:
        _fail(request, error.with_traceback(None))  # whose frames would keep the request's memory
    else:
        request.ended_at = time.monotonic()
        if not request.reply.done():
            request.reply.set_result(outputs)


def _as_message(batch: list[Request]) -> Batch:
    pieces = [request.piece for request in batch if request.piece] if batch[0].piece else []
    return Batch([request.feeds for request in batch], batch[0].outputs, pieces)


def _deadline_error(request: Request) -> DeadlineError:
    seconds = request.clock.limit_seconds if request.clock else request.deadline - request.queued_at
    flag = "--job-timeout-seconds" if request.background else "--request-timeout-seconds"
    return DeadlineError(
        f"The request passed its deadline of {seconds:.3g} s; send less work, or raise its timeout or {flag}."
    )


def _fail(request: Request, error: Exception) -> None:
    if not request.reply.done():
        request.reply.set_exception(error)
