"""The registry of loaded model versions, which routes requests to them. They can change at any time."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from lowbit.errors import BundleError, LowbitError
from lowbit.runtime.quota import cpu_quota
from lowbit.serving.errors import NotFoundError, NotReadyError
from lowbit.serving.models.served_model import ServedModel
from lowbit.serving.settings import QueueLimits, WorkerSettings
from lowbit.serving.storage.bundle_cache import BundleCache
from lowbit.serving.storage.discovery import Source, check_model_name, parse_version

_log = logging.getLogger(__name__)

_NAMES_IN_ERRORS = 20


class Registry:
    """Callers must run one load or unload at a time for each version."""

    def __init__(
        self, data_dir: Path, workers: WorkerSettings, queue: QueueLimits, max_output_bytes: int
    ) -> None:
        self.pins: dict[str, int] = {}
        """Default versions. A model without a pin defaults to its highest loaded version."""
        self.failures: dict[tuple[str, int], str] = {}
        """Why the latest attempt to load a version failed."""
        self.loading: set[tuple[str, int]] = set()
        self.draining: set[ServedModel] = set()
        self.drain_jobs: Callable[[ServedModel], Awaitable[None]] | None = None
        """Waits for a version's jobs before it stops, within the time that it gets to drain."""
        self._drain_seconds = queue.request_timeout_seconds
        self._cache = BundleCache(data_dir)
        self._routes: dict[str, dict[int, ServedModel]] = {}
        self._alive: dict[ServedModel, BinaryIO] = {}  # routed, warming up or draining; with bundle locks
        self._make_model = partial(ServedModel, data_dir, workers, queue, max_output_bytes, set())
        self._load_slots = asyncio.Semaphore(cpu_quota())

    def models(self, name: str | None = None) -> list[ServedModel]:
        names = sorted(self._routes) if name is None else [name]
        return [model for name in names for _, model in sorted(self._routes.get(name, {}).items())]

    def loaded(self, name: str, version: int) -> ServedModel | None:
        return self._routes.get(name, {}).get(version)

    def serves(self, name: str, version: int, digest: str | None) -> bool:
        model = self.loaded(name, version)
        return model is not None and model.ready and model.bundle.digest == digest

    def default_version(self, name: str) -> int | None:
        return self.pins.get(name) or max(self._routes.get(name, ()), default=None)

    def resolve(self, name: str, version: str | None = None) -> ServedModel:
        """The version for a request. Admit it before any ``await``, so that an unload waits for it."""
        if versions := self._routes.get(name):
            number = (self.pins.get(name) or max(versions)) if version is None else parse_version(version)
            if number in versions:
                return versions[number]
        raise self._explain_absence(name, version)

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
        self._routes.setdefault(source.name, {})[source.version] = model
        _log.info("Loaded %s (%s) from %s", model.label, model.manifest.precision, model.source.path)
        if replaced is not None:
            await self._retire(replaced)
        return model

    async def unload(self, name: str, *versions: int) -> None:
        """Stops routing to these versions, all at once, and returns when they have drained."""
        routes = self._routes.get(name, {})
        models = [routes.pop(version) for version in versions if version in routes]
        if not routes:
            self._routes.pop(name, None)
        await asyncio.gather(*map(self._retire, models))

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
        await asyncio.to_thread(self._cache.prune)

    def abort(self) -> None:
        for model in self._alive:
            model.abort()

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop, self._alive))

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

    async def _retire(self, model: ServedModel) -> None:
        self.draining.add(model)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._drain_seconds):
                    await model.drain()
                    if self.drain_jobs is not None:
                        await self.drain_jobs(model)
                        await model.drain()
        finally:
            self.draining.discard(model)
            await self._stop(model)
        _log.info("Stopped serving %s", model.label)
        await self.prune_cache()

    async def _stop(self, model: ServedModel) -> None:
        await model.stop()
        if lock := self._alive.pop(model, None):
            lock.close()

    def _explain_absence(self, name: str, version: str | None) -> LowbitError:
        wanted = self.pins.get(name) if version is None else parse_version(version) or -1
        if any(key[0] == name and wanted in (None, key[1]) for key in self.loading):
            return NotReadyError(f"Model {name!r} is still loading; retry shortly.")
        for (failed_name, failed_version), reason in self.failures.items():
            if failed_name == name and wanted in (None, failed_version):
                return NotReadyError(f"Model {name!r} version {failed_version} failed to load: {reason}")
        if name in self._routes:
            return NotFoundError(
                f"Model {name!r} has no version {version or wanted}; it has {sorted(self._routes[name])}."
            )
        names = sorted(self._routes)
        more = " and more" if len(names) > _NAMES_IN_ERRORS else ""
        return NotFoundError(f"There is no model {name!r}; the server has {names[:_NAMES_IN_ERRORS]}{more}.")
