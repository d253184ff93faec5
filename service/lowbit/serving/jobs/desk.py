"""Jobs as the routes see them: submit, look up, wait, cancel, list."""

import asyncio
import contextlib
import hashlib
import re
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

from lowbit.errors import LowbitError
from lowbit.runtime.batching import Tensors
from lowbit.serving.errors import NotFoundError
from lowbit.serving.jobs import payloads
from lowbit.serving.jobs.compiling import Compiles
from lowbit.serving.jobs.gateway import Gateway
from lowbit.serving.jobs.inferring import inference_lane, off_loop_if_large, target_of
from lowbit.serving.jobs.records import UNFINISHED, Job, Order, State
from lowbit.serving.jobs.runner import Lane, Runner
from lowbit.serving.jobs.waiting import Waiters
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.repository import Repository
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.settings import Settings
from lowbit.serving.storage.staging import Staging

_ID_BYTES = 16
_ID = re.compile(r"[0-9a-f]{32}")
_DRAIN_POLL_SECONDS = 0.05


class Jobs:
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        repository: Repository,
        staging: Staging,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._is_stopping = is_stopping
        self._gateway = Gateway(settings)
        self._waiters = Waiters(self._gateway, is_stopping)
        self._compiles = Compiles(self._gateway, repository, staging, settings)
        self.runner = Runner(self._gateway, self._waiters, self, settings)

    async def run(self) -> None:
        """Start it once the models have loaded, or their jobs would look stranded."""
        if await asyncio.to_thread(self._gateway.may_hold_jobs):
            self._gateway.in_use.set()
        await self._gateway.in_use.wait()
        await self.runner.run()

    def close(self) -> None:
        self._gateway.close()

    async def submit(
        self, model: ServedModel, terms: payloads.Terms, feeds: Tensors, key: str | None, by_version: bool
    ) -> Job:
        """Unless the request named its version, it counts as a repeat even after the default has changed."""

        def prepare() -> tuple[bytes, str]:
            payload = payloads.pack(terms, dict(sorted(feeds.items())))
            return payload, hashlib.sha256(payload).hexdigest() + (f"/{model.version}" if by_version else "")

        payload, fingerprint = await off_loop_if_large(sum(x.nbytes for x in feeds.values()), prepare)
        job_id, target = secrets.token_hex(_ID_BYTES), target_of(model)
        order = Order(job_id, "infer", model.name, model.version, target, len(payload), key, fingerprint)
        return await self._add(order, payload)

    async def submit_compile(self, model_name: str, upload: Path, key: str | None) -> Job:
        """``upload`` is a staging folder that the caller holds."""
        job_id = secrets.token_hex(_ID_BYTES)
        payload, fingerprint, size_bytes = await asyncio.to_thread(self._compiles.keep, upload, job_id)
        # If this stores no job, the runner's sweep deletes the upload.
        order = Order(job_id, "compile", model_name, None, job_id, max(size_bytes, 1), key, fingerprint)
        return await self._add(order, payload)

    async def find(self, job_id: str) -> Job:
        self._check_id(job_id)
        return _found(await self._gateway.store(lambda store: store.find(job_id)))

    async def wait(
        self, job_id: str, seconds: float, attend: Callable[[asyncio.Future[None]], Awaitable[None]]
    ) -> Job:
        """``attend`` awaits the future, and may give up on it."""
        self._check_id(job_id)
        with self._waiters.watching(job_id, seconds) as woken:
            job = await self.find(job_id)
            if job.state not in UNFINISHED or not seconds or self._is_stopping():
                return job
            await attend(woken)
        return await self.find(job_id)

    async def result(self, job: Job) -> bytes:
        if not (result := await self._gateway.store(lambda store: store.read_result(job))):
            raise _no_job()
        return result

    async def cancel(self, job_id: str) -> Job:
        """Whichever server runs it stops when it next renews the lease."""
        self._check_id(job_id)
        job = _found(await self._gateway.store(lambda store: store.cancel(job_id)))
        if job.state not in UNFINISHED:
            self._waiters.wake(job_id)
        return job

    async def page(
        self, model_name: str | None, state: State | None, before: int | None, limit: int
    ) -> list[Job]:
        if not self._gateway.exists or not (model_name or "").isprintable():
            return []
        return await self._gateway.store(lambda store: store.page(model_name, state, before, limit))

    async def drain(self, model: ServedModel) -> None:
        """Returns when a version that is being stopped has no jobs left that need it."""
        target = target_of(model)
        with contextlib.suppress(LowbitError):
            while (
                self._gateway.in_use.is_set()
                and model.ready
                and not self._is_stopping()
                and all(target_of(other) != target for other in self._registry.models(model.name))
                and await self._gateway.store(lambda store: store.has_unfinished(target))
            ):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)

    # What the runner asks of its host.

    def lane(self, target: str) -> Lane | None:
        name, slash, _ = target.partition("/")
        if not slash:
            return self._compiles.lane(target)
        for model in (*self._registry.models(name), *self._registry.draining):
            if model.ready and target_of(model) == target:
                return inference_lane(model, self._settings)
        return None

    def is_stopping(self) -> bool:
        return self._is_stopping()

    def is_loading(self, model_name: str) -> bool:
        return any(name == model_name for name, _ in self._registry.loading)

    async def sweep(self) -> None:
        await self._compiles.sweep()

    async def _add(self, order: Order, payload: bytes) -> Job:
        job = await self._gateway.store(lambda store: store.add(order, payload))
        self.runner.notice(order.target)
        return job

    def _check_id(self, job_id: str) -> None:
        if not _ID.fullmatch(job_id) or not self._gateway.exists:
            raise _no_job()


def _found(job: Job | None) -> Job:
    if job is None:
        raise _no_job()
    return job


def _no_job() -> NotFoundError:
    return NotFoundError(
        "There is no job with this id; a finished one is deleted after --job-ttl-seconds, or sooner past"
        " --max-results-bytes."
    )
