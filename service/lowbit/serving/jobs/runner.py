"""The job runner: one loop that renews leases, stores outcomes, and claims and starts queued jobs."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable

from lowbit.errors import LowbitError
from lowbit.serving.background import Background
from lowbit.serving.errors import InternalError, NotReadyError
from lowbit.serving.jobs.compile import CompileJobs
from lowbit.serving.jobs.db.client import DatabaseClient
from lowbit.serving.jobs.inference import inference_handler
from lowbit.serving.jobs.long_poll import LongPolls
from lowbit.serving.jobs.records import Backlog, Claim, JobHandler, Outcome
from lowbit.serving.models.registry import Registry
from lowbit.serving.telemetry import tracing
from lowbit.serving.telemetry.logs import ErrorLog

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_PURGE_SECONDS = 5.0
_LAST_WRITE_SECONDS = 5.0
_MAX_MESSAGE_CHARACTERS = 10_000


class JobRunner:
    def __init__(
        self,
        db: DatabaseClient,
        registry: Registry,
        compiles: CompileJobs,
        background: Background,
        is_stopping: Callable[[], bool],
    ) -> None:
        self.backlogs: list[Backlog] = []
        """The unfinished jobs of all servers, as last read."""
        self.finished: Counter[tuple[str, str, str]] = Counter()
        """How many jobs this server has finished, by model, kind and state."""
        self._db = db
        self.long_polls = LongPolls(db, is_stopping)
        self._registry = registry
        self._compiles = compiles
        self._background = background
        self._is_stopping = is_stopping
        self._recover_seconds = db.settings.job_lease_seconds / 4
        self._due = asyncio.Event()
        self._queued: dict[str, None] = {}  # targets that may have queued jobs, oldest first
        self._held: dict[Claim, JobHandler] = {}  # running, or ended and not yet settled
        self._tasks: dict[Claim, asyncio.Task[None]] = {}
        self._outcomes: dict[Claim, Outcome] = {}
        self._tick_at = self._recover_at = self._purge_at = 0.0

    def notify(self, target: str) -> None:
        self._queued[target] = None
        self._due.set()

    async def run(self) -> None:
        """Runs until cancelled, then requeues its jobs, so that nobody waits for their leases to end."""
        errors = ErrorLog(_log, "Jobs are held up")
        try:
            while True:
                self._due.clear()
                with errors.catching(Exception):
                    await self._step()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_TICK_SECONDS):
                            await self._due.wait()
                    continue
                self._background.errors["jobs"] += 1
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            await self._requeue_all()

    async def _step(self) -> None:
        ticking = time.monotonic() >= self._tick_at
        if ticking:
            self._tick_at = time.monotonic() + _TICK_SECONDS / 2
            await self._purge()  # first: it may be what frees a full disk
            await self._renew()
        await self._settle()
        if not self._is_stopping():
            if ticking:
                await self._poll_backlogs()
            for target in list(self._queued):
                await self._claim(target)

    async def _renew(self) -> None:
        if claims := list(self._held):
            for claim in await self._db.leases(lambda leases: leases.renew(claims)):
                if (task := self._tasks.get(claim)) and not task.cancelling():
                    task.cancel()

    async def _purge(self) -> None:
        if time.monotonic() >= self._purge_at:
            self._purge_at = time.monotonic() + _PURGE_SECONDS
            if await self._db.leases(lambda leases: leases.purge()):
                self._purge_at = 0.0

    async def _settle(self) -> None:
        if outcomes := dict(self._outcomes):
            try:
                finished = await self._db.leases(lambda leases: leases.settle(outcomes))
            finally:
                self._outcomes |= outcomes  # a result that did not fit is now a failure
            for claim in finished:
                self.finished[claim.job.model_name, claim.job.kind, outcomes[claim].state] += 1
                self.long_polls.wake(claim.job.id)
            for claim in outcomes:
                del self._outcomes[claim], self._held[claim]
                self._registry.memory.forget_result(claim)
            if any(claim.job.kind == "compile" for claim in outcomes):
                self._background.spawn("cleanup", self._compiles.sweep())

    async def _poll_backlogs(self) -> None:
        self.backlogs = await self._db.leases(lambda leases: leases.backlogs())
        self._queued = {each.target: None for each in self.backlogs if each.queued} | self._queued
        if self.backlogs and time.monotonic() >= self._recover_at:
            self._recover_at = time.monotonic() + self._recover_seconds
            loading = {name for name, _ in self._registry.loading}
            offered = {b.target for b in self.backlogs if b.model_name in loading or self._can_run(b)}
            lacking = {each.target for each in self.backlogs} - offered
            await self._db.leases(lambda leases: leases.recover(offered, lacking))

    def _can_run(self, backlog: Backlog) -> bool:
        """Whether this server can run these jobs, if need be by loading weights that it no longer serves."""
        if self._handler(backlog.target):
            return True
        name, _, digest = backlog.target.partition("/")
        return bool(digest) and self._registry.revive(name, backlog.model_version or 1, digest)

    def _handler(self, target: str) -> JobHandler | None:
        """How this server would run the target's jobs, or None if it cannot."""
        return inference_handler(self._registry, target) if "/" in target else self._compiles.handler(target)

    async def _claim(self, target: str) -> None:
        if (handler := self._handler(target)) is None:
            del self._queued[target]
            return
        sizes = [claim.job.size_bytes for claim, other in self._held.items() if other.name == handler.name]
        free_jobs, free_bytes = handler.max_jobs - len(sizes), handler.max_bytes - sum(sizes)
        if free_jobs <= 0 or free_bytes <= 0:
            return
        del self._queued[target]  # first, so that a job that is added meanwhile is not missed
        claims = await self._db.leases(lambda leases: leases.claim(target, free_jobs, free_bytes))
        if len(claims) == free_jobs or sum(claim.job.size_bytes for claim in claims) >= free_bytes:
            self._queued[target] = None
        for claim in claims:
            self._start(claim, handler)

    def _start(self, claim: Claim, handler: JobHandler) -> None:
        def ended(_: object) -> None:
            del self._tasks[claim]
            self._outcomes.setdefault(claim, Outcome("queued"))
            self._due.set()

        self._held[claim] = handler
        run = self._run_one if tracing.tracer is None else self._run_traced
        self._tasks[claim] = asyncio.create_task(run(claim, handler))
        self._tasks[claim].add_done_callback(ended)

    async def _run_traced(self, claim: Claim, handler: JobHandler) -> None:
        tracer, job = tracing.tracer, claim.job
        assert tracer is not None
        with tracer.serving(f"job {job.kind}", claim.trace or {}, {}, "CONSUMER"):
            tracer.annotate(model=job.model_name, job_number=job.number)
            now = time.monotonic()
            tracer.add_stages([("job queue", now - ((job.started_at or 0) - job.created_at), now)])
            await self._run_one(claim, handler)
            outcome = self._outcomes[claim]
            tracer.annotate(outcome=outcome.error_code or outcome.state)
            if outcome.error_code:
                tracer.fail(outcome.error_code)

    async def _run_one(self, claim: Claim, handler: JobHandler) -> None:
        try:
            outcome = await handler.run(claim)
        except NotReadyError:
            outcome = Outcome("queued")
        except LowbitError as error:
            outcome = _failure(error)
        except Exception:
            _log.exception("A job failed", extra={"fields": {"job_number": claim.job.number}})
            outcome = _failure(InternalError("lowbit has a bug; please report it with the server's log."))
        self._outcomes[claim] = outcome

    async def _requeue_all(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(LowbitError, TimeoutError):
            await asyncio.wait_for(self._settle(), _LAST_WRITE_SECONDS)


def _failure(error: LowbitError) -> Outcome:
    """A failed outcome, with its message escaped: PostgreSQL refuses NUL and lone surrogates."""
    message = str(error)[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
    return Outcome("failed", error_code=error.code, error_message=message.replace("\0", "\\0"))
