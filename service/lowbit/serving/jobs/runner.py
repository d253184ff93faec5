"""Runs the jobs that this server can. One loop does all its writing: settle, keep the leases, claim."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from lowbit.errors import LowbitError
from lowbit.serving.errors import InternalError, NotReadyError
from lowbit.serving.jobs.gateway import Gateway
from lowbit.serving.jobs.records import Backlog, Claim, Outcome
from lowbit.serving.jobs.waiting import Waiters
from lowbit.serving.settings import Settings
from lowbit.serving.telemetry.logs import Complaint

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_PURGE_SECONDS = 5.0
_LAST_WRITE_SECONDS = 5.0
_MAX_MESSAGE_CHARACTERS = 10_000


@dataclass(frozen=True)
class Lane:
    """How to run a target's jobs. Lanes of one name share their limits."""

    name: str
    max_jobs: int
    max_bytes: int
    run: Callable[[Claim], Awaitable[Outcome]]
    """Raising NotReadyError hands the job back; any other error fails it."""


class Host(Protocol):
    def lane(self, target: str) -> Lane | None: ...
    def is_stopping(self) -> bool: ...
    def is_loading(self, model_name: str) -> bool: ...
    async def sweep(self) -> None: ...


class Runner:
    def __init__(self, gateway: Gateway, waiters: Waiters, host: Host, settings: Settings) -> None:
        self.backlogs: list[Backlog] = []
        """Of all servers, as last seen."""
        self.finished: Counter[tuple[str, str, str]] = Counter()
        """By this server, for each model, kind and state."""
        self._gateway = gateway
        self._waiters = waiters
        self._host = host
        self._tidy_seconds = settings.job_lease_seconds / 4
        self._due = asyncio.Event()
        self._queued: dict[str, None] = {}  # targets that may have queued jobs, oldest first
        self._held: dict[Claim, Lane] = {}  # running, or ended and not yet settled
        self._tasks: dict[Claim, asyncio.Task[None]] = {}
        self._outcomes: dict[Claim, Outcome] = {}
        self._tick_at = self._tidy_at = self._purge_at = 0.0

    def notice(self, target: str) -> None:
        self._queued[target] = None
        self._due.set()

    async def run(self) -> None:
        """When cancelled, it hands its jobs back, so that nobody waits for their leases to end."""
        complaint = Complaint(_log, "Jobs are held up")
        try:
            while True:
                self._due.clear()
                try:
                    await self._step()
                    complaint.clear()
                except Exception as error:
                    complaint.make(error)
                    await asyncio.sleep(_TICK_SECONDS)
                timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._due.set)
                await self._due.wait()
                timer.cancel()
        finally:
            await self._hand_back()

    async def _step(self) -> None:
        ticking = time.monotonic() >= self._tick_at
        if ticking:
            self._tick_at = time.monotonic() + _TICK_SECONDS / 2
            await self._purge()  # first: it may be what frees a full disk
            await self._renew()
        await self._settle()
        if not self._host.is_stopping():
            if ticking:
                await self._look_around()
            for target in list(self._queued):
                await self._claim(target)

    async def _renew(self) -> None:
        if claims := list(self._held):
            for claim in await self._gateway.leases(lambda leases: leases.renew(claims)):
                if (task := self._tasks.get(claim)) and not task.cancelling():
                    task.cancel()

    async def _purge(self) -> None:
        if time.monotonic() >= self._purge_at:
            self._purge_at = time.monotonic() + _PURGE_SECONDS
            if await self._gateway.leases(lambda leases: leases.purge()):
                self._purge_at = 0.0
            await self._host.sweep()

    async def _settle(self) -> None:
        if outcomes := dict(self._outcomes):
            for claim in await self._gateway.leases(lambda leases: leases.settle(outcomes)):
                self.finished[claim.job.model_name, claim.job.kind, outcomes[claim].state] += 1
                self._waiters.wake(claim.job.id)
            for claim in outcomes:
                del self._outcomes[claim], self._held[claim]
            if any(claim.job.kind == "compile" for claim in outcomes):
                await self._host.sweep()

    async def _look_around(self) -> None:
        self.backlogs = await self._gateway.leases(lambda leases: leases.survey())
        self._queued = {each.target: None for each in self.backlogs if each.queued} | self._queued
        if self.backlogs and time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + self._tidy_seconds
            host = self._host
            offered = {
                b.target for b in self.backlogs if host.lane(b.target) or host.is_loading(b.model_name)
            }
            lacking = {each.target for each in self.backlogs} - offered
            await self._gateway.leases(lambda leases: leases.tidy(offered, lacking))

    async def _claim(self, target: str) -> None:
        if (lane := self._host.lane(target)) is None:
            del self._queued[target]
            return
        sizes = [claim.job.size_bytes for claim, other in self._held.items() if other.name == lane.name]
        free_jobs, free_bytes = lane.max_jobs - len(sizes), lane.max_bytes - sum(sizes)
        if free_jobs <= 0 or free_bytes <= 0:
            return
        del self._queued[target]  # first, so that a job that is added meanwhile is not missed
        claims = await self._gateway.leases(lambda leases: leases.claim(target, free_jobs, free_bytes))
        if len(claims) == free_jobs or sum(claim.job.size_bytes for claim in claims) >= free_bytes:
            self._queued[target] = None
        for claim in claims:
            self._start(claim, lane)

    def _start(self, claim: Claim, lane: Lane) -> None:
        def ended(_: object) -> None:
            del self._tasks[claim]
            self._outcomes.setdefault(claim, Outcome("queued"))
            self._due.set()

        self._held[claim] = lane
        self._tasks[claim] = asyncio.create_task(self._run_one(claim, lane))
        self._tasks[claim].add_done_callback(ended)

    async def _run_one(self, claim: Claim, lane: Lane) -> None:
        try:
            outcome = await lane.run(claim)
        except NotReadyError:
            outcome = Outcome("queued")
        except LowbitError as error:
            outcome = _failure(error)
        except Exception:
            _log.exception("A job failed", extra={"fields": {"job_number": claim.job.number}})
            outcome = _failure(InternalError("lowbit has a bug; please report it with the server's log."))
        self._outcomes[claim] = outcome

    async def _hand_back(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with contextlib.suppress(LowbitError, TimeoutError):
            await asyncio.wait_for(self._settle(), _LAST_WRITE_SECONDS)


def _failure(error: LowbitError) -> Outcome:
    """A message may quote the caller's text, and PostgreSQL takes neither NUL nor half a surrogate pair."""
    message = str(error)[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
    return Outcome("failed", error_code=error.code, error_message=message.replace("\0", "\\0"))
