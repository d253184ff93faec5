"""The registry of loaded model versions: it warms them up, routes to them, and retires them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

from lowbit.errors import BundleError, LowbitError
from lowbit.runtime.quota import cpu_quota
from lowbit.serving.background import Background
from lowbit.serving.models.routing import RoutingTable
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.scheduling.dispatcher import Host
from lowbit.serving.scheduling.memory_budget import MemoryBudget
from lowbit.serving.settings import QueueLimits, WorkerSettings
from lowbit.serving.storage.bundle_cache import BundleCache
from lowbit.serving.storage.discovery import Source, check_model_name
from lowbit.serving.storage.threads import in_disk_thread

_log = logging.getLogger(__name__)

_REVIVE_AGAIN_SECONDS = 60.0


class AcceptedJobs(Protocol):
    async def drain(self, model: ServedModel) -> None:
        """Returns when no job needs this version's workers."""

    async def needed_weights(self) -> set[tuple[str, str]]:
        """The model names and digests that unfinished jobs belong to."""


class Registry(RoutingTable):
    """Callers must run one load or unload at a time for each version."""

    jobs: AcceptedJobs
    """Set before the first load."""

    def __init__(
        self,
        data_dir: Path,
        workers: WorkerSettings,
        queue: QueueLimits,
        max_output_bytes: int,
        background: Background,
    ) -> None:
        super().__init__()
        self.draining: set[ServedModel] = set()
        """Versions that take no new requests, and are finishing their work."""
        self._background = background
        self._drain_seconds = queue.request_timeout_seconds
        self._cache = BundleCache(data_dir)
        self._reviving: set[tuple[str, str]] = set()
        self._revive_after: dict[tuple[str, str], float] = {}
        self._alive: dict[ServedModel, BinaryIO] = {}  # routed, warming up or draining; with bundle locks
        self.memory = MemoryBudget(workers.max_worker_memory_bytes)
        self._host = Host(self.memory)
        self._make_model = partial(ServedModel, data_dir, workers, queue, max_output_bytes, self._host)
        self._load_slots = asyncio.Semaphore(cpu_quota())

    async def load(self, source: Source, keep: Callable[[], Source] | None = None) -> ServedModel:
        """Warms a version up, then routes to it. One that it replaces drains; a failure changes nothing.

        For an upload, ``keep`` runs in a thread after the warm-up, stores the bundle and returns its place.
        """
        key = (source.name, source.version)
        self.loading.add(key)
        try:
            model = await self._warm_up(source, keep)
        except LowbitError as error:
            if keep is None:
                self.failures[key] = str(error)
            _log.error("Cannot load %r version %d: %s", *key, error)
            raise
        finally:
            self.loading.discard(key)
        self.failures.pop(key, None)
        replaced = self.loaded(*key)
        _log.info("Loaded %s (%s) from %s", model.label, model.manifest.precision, model.source.path)
        self._add_route(model)
        if replaced is not None:
            await self._retire([replaced])
        return model

    async def unload(self, name: str, *versions: int) -> None:
        """Stops routing to these versions, all at once, and retires them."""
        await self._retire(self._remove_routes(name, versions))

    def revive(self, name: str, version: int, digest: str) -> bool:
        """Loads weights that are no longer served from the cache, only to finish their jobs.

        Returns whether the jobs can expect to run here.
        """
        key = (name, digest)
        same = [model for model in self._alive if (model.name, model.bundle.digest) == key]
        if same or key in self._reviving:
            return not any(self.loaded(name, model.version) is model and not model.ready for model in same)
        if time.monotonic() < self._revive_after.get(key, 0):
            return False
        self._reviving.add(key)
        self._background.spawn(
            "retirement", self._revive(Source(name, version, self._cache.path(digest)), key)
        )
        return True

    async def refresh_variables(self, name: str | None = None, digest: str | None = None) -> None:
        """Gives stored variable values to the matching versions, even those warming up or draining."""
        models = [
            model
            for model in self._alive
            if model.variables.specs and name in (None, model.name) and digest in (None, model.bundle.digest)
        ]
        outcomes = await asyncio.gather(
            *(each.variables.refresh() for each in models), return_exceptions=True
        )
        for error in filter(None, outcomes):
            raise error

    async def prune_cache(self) -> None:
        """Deletes the copies of bundles that no server holds and no job needs."""
        if unused := await in_disk_thread(self._cache.unused):
            with contextlib.suppress(LowbitError):  # the job database may be back next time
                needed = {digest for _, digest in await self.jobs.needed_weights()}
                await in_disk_thread(self._cache.prune, unused - needed)

    def abort(self) -> None:
        for model in self._alive:
            model.abort()

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop, self._alive))
        await self._host.fork_server.stop()

    async def _warm_up(self, source: Source, keep: Callable[[], Source] | None) -> ServedModel:
        check_model_name(source.name)
        async with self._load_slots:
            bundle, lock = await asyncio.to_thread(self._cache.acquire, source.path)
            model = self._make_model(source, bundle)
            self._alive[model] = lock
            try:
                await model.variables.refresh()
                await model.start()
                if keep is not None:
                    model.source = await asyncio.to_thread(keep)
            except BaseException as error:
                await self._stop(model)
                await self.prune_cache()
                if isinstance(error, BundleError):  # workers know it only by its private copy's name
                    raise BundleError(str(error).replace(bundle.path.name, source.path.name)) from error
                raise
        return model

    async def _revive(self, source: Source, key: tuple[str, str]) -> None:
        try:
            model = await self._warm_up(source, None)
        except LowbitError as error:
            self._revive_after[key] = time.monotonic() + _REVIVE_AGAIN_SECONDS
            _log.warning("Cannot load earlier weights of %r for their jobs: %s", source.name, error)
            return
        finally:
            self._reviving.discard(key)
        _log.info("Loaded the earlier weights of %s, to finish their jobs", model.label)
        self.draining.add(model)
        await self._finish(model)

    async def _retire(self, models: list[ServedModel]) -> None:
        """Returns once they have stopped, or after a request's deadline. Their jobs go on either way."""
        self.draining.update(models)
        if tasks := [self._background.spawn("retirement", self._finish(model)) for model in models]:
            await asyncio.wait(tasks, timeout=self._drain_seconds)

    async def _finish(self, model: ServedModel) -> None:
        try:
            await self._drain_requests(model)  # first: one may be submitting a job
            await self.jobs.drain(model)
            await self._drain_requests(model)
        finally:
            self.draining.discard(model)
            await self._stop(model)
        _log.info("Stopped serving %s", model.label)
        await self.prune_cache()

    async def _drain_requests(self, model: ServedModel) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(model.drain(), self._drain_seconds)

    async def _stop(self, model: ServedModel) -> None:
        await model.stop()
        if lock := self._alive.pop(model, None):
            lock.close()
