"""The job API that transports call: submit, look up, wait, cancel and list."""

import asyncio
import contextlib
import hashlib
import re
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from lowbit.bundle.task import TaskKind
from lowbit.errors import LowbitError
from lowbit.runtime.batching import Tensors
from lowbit.serving.background import Background
from lowbit.serving.errors import ConflictError, JobNotFinishedError, JobNotFoundError
from lowbit.serving.jobs.compile import CompileJobs
from lowbit.serving.jobs.db.client import DatabaseClient
from lowbit.serving.jobs.inference import in_thread_if_large, target_of
from lowbit.serving.jobs.payloads import JobOptions, pack, unpack
from lowbit.serving.jobs.records import UNFINISHED, Job, Kind, NewJob, State
from lowbit.serving.jobs.runner import JobRunner
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.tasks.calls import TaskCall
from lowbit.serving.telemetry import tracing

_ID_BYTES = 16
_ID = re.compile(r"[0-9a-f]{32}")
_DRAIN_POLL_SECONDS = 0.1


class JobService:
    def __init__(
        self,
        db: DatabaseClient,
        registry: Registry,
        compiles: CompileJobs,
        background: Background,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._is_stopping = is_stopping
        self._db = db
        self._registry = registry
        self._compiles = compiles
        self.timeout_seconds = db.settings.job_timeout_seconds
        self.runner = JobRunner(db, registry, compiles, background, is_stopping)

    async def run(self) -> None:
        """Runs jobs, once there is a database. Call it after models load, or their jobs would be failed."""
        if self._db.exists:
            self._db.in_use.set()
        await self._db.in_use.wait()
        await self.runner.run()

    async def submit(
        self, model: ServedModel, options: JobOptions, feeds: Tensors, key: str | None, by_version: bool
    ) -> Job:
        """Stores a checked request as a job, or returns the earlier job that has the idempotency ``key``.

        Unless the request named its version, it counts as a repeat even after the default has changed.
        """

        size_bytes = sum(x.nbytes for x in feeds.values())
        payload = await in_thread_if_large(size_bytes, lambda: pack(options, dict(sorted(feeds.items()))))
        return await self._add_for(model, "infer", payload, key, by_version)

    async def submit_task(
        self, model: ServedModel, kind: TaskKind, call: TaskCall, key: str | None, by_version: bool
    ) -> Job:
        """Like ``submit``, for text or images."""
        return await self._add_for(model, kind, msgspec.msgpack.encode(call), key, by_version)

    async def submit_compile(
        self, model_name: str, upload: Path, options: dict[str, Any], default: bool | None, key: str | None
    ) -> Job:
        """Stores a compile job. ``upload`` is a staging folder with its files, which the caller holds."""
        job_id = secrets.token_hex(_ID_BYTES)
        payload, fingerprint, size_bytes = await asyncio.to_thread(
            self._compiles.keep, upload, options, default, job_id
        )
        # If this stores no job, a sweep deletes the upload.
        new = NewJob(job_id, "compile", model_name, None, job_id, max(size_bytes, 1), key, fingerprint)
        return await self._add(new, payload)

    async def find(self, job_id: str) -> Job:
        self._check_id(job_id)
        return await self._db.store(lambda store: store.find(job_id))

    async def wait(
        self, job_id: str, seconds: float, watch: Callable[[asyncio.Future[None]], Awaitable[None]]
    ) -> Job:
        """The job, once it has finished or after ``seconds``. ``watch`` awaits a future, and may give up."""
        with self.runner.long_polls.watching(job_id, seconds) as woken:
            job = await self.find(job_id)
            if job.state not in UNFINISHED or not seconds or self._is_stopping():
                return job
            await watch(woken)
        return await self.find(job_id)

    async def result(self, job: Job) -> bytes:
        """A succeeded job's result as it is stored: JSON for a compile or a task."""
        return await self._db.store(lambda store: store.read_result(job))

    async def outputs(self, job: Job) -> tuple[JobOptions, Tensors]:
        memory = self._registry.memory
        async with memory.reading_reply(job.size_bytes):
            result = await self.result(job)
            options, outputs = await in_thread_if_large(len(result), lambda: unpack(result))
            memory.admit_reply(outputs, background=True)
        return options, outputs

    async def delete_result(self, job_id: str) -> Job:
        """Frees the space of a finished job's result."""
        job = await self.find(job_id)
        if job.state in UNFINISHED:
            raise JobNotFinishedError(f"The job is still {job.state}; wait for it, or cancel it.")
        await self._db.store(lambda store: store.delete_result(job))
        return job

    async def cancel(self, job_id: str) -> Job:
        """Cancels a job. The server that is running it stops when it next renews its lease."""
        self._check_id(job_id)
        job = await self._db.store(lambda store: store.cancel(job_id))
        if job.state not in UNFINISHED:
            self.runner.long_polls.wake(job_id)
        return job

    async def page(
        self, model_name: str | None, state: State | None, before: int | None, limit: int
    ) -> list[Job]:
        if not self._db.exists or not (model_name or "").isprintable():
            return []
        return await self._db.store(lambda store: store.page(model_name, state, before, limit))

    async def drain(self, model: ServedModel) -> None:
        """Returns when a version that is being stopped has no jobs left, or cannot run them now."""
        target = target_of(model)
        with contextlib.suppress(LowbitError):
            while (
                self._db.in_use.is_set()
                and model.ready
                and not self._is_stopping()
                and all(target_of(other) != target for other in self._registry.models(model.name))
                and await self._db.store(lambda store: store.has_unfinished(target))
            ):
                await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def needed_weights(self) -> set[tuple[str, str]]:
        if not self._db.exists:
            return set()
        targets = await self._db.store(lambda store: store.unfinished_targets())
        return {(name, digest) for name, _, digest in (target.partition("/") for target in targets) if digest}

    async def _add_for(
        self, model: ServedModel, kind: Kind, payload: bytes, key: str | None, by_version: bool
    ) -> Job:
        digest = await in_thread_if_large(len(payload), lambda: hashlib.sha256(payload).hexdigest())
        model.check_ready()  # while a slow request arrived, its version may have been deleted
        fingerprint = digest + (f"/{model.version}" if by_version else "")
        job_id, target = secrets.token_hex(_ID_BYTES), target_of(model)
        new = NewJob(job_id, kind, model.name, model.version, target, len(payload), key, fingerprint)
        return await self._add(new, payload)

    async def _add(self, new: NewJob, payload: bytes) -> Job:
        if not self._db.settings.max_jobs:
            raise ConflictError("Jobs are off on this server (--max-jobs 0); call the model directly.")
        trace = tracing.tracer.headers() if tracing.tracer else None
        job = await self._db.store(lambda store: store.add(new, payload, trace))
        self.runner.notify(new.target)
        return job

    def _check_id(self, job_id: str) -> None:
        if not _ID.fullmatch(job_id) or not self._db.exists:
            raise JobNotFoundError
