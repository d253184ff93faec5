"""Which versions of which models take requests. Versions can come and go while the server runs."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable

from lowbit.errors import LowbitError
from lowbit.runtime.quota import cpu_quota
from lowbit.serving.cache import BundleCache
from lowbit.serving.discovery import Source, check_model_name, parse_version
from lowbit.serving.errors import NotFoundError, NotReadyError
from lowbit.serving.model import ServedModel
from lowbit.serving.settings import Settings

_log = logging.getLogger(__name__)

_NAMES_IN_ERRORS = 20


class Registry:
    def __init__(self, settings: Settings) -> None:
        self.pins: dict[str, int] = {}
        """Default versions. A model without a pin defaults to its highest loaded version."""
        self.failures: dict[tuple[str, int], str] = {}
        """Why the latest attempt to load a version failed."""
        self.loading: set[tuple[str, int]] = set()
        self._settings = settings
        self._cache = BundleCache(settings.data_dir)
        self._routes: dict[str, dict[int, ServedModel]] = {}
        self._alive: set[ServedModel] = set()  # those in the routes, warming up or draining
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._load_slots = asyncio.Semaphore(cpu_quota())

    def models(self, name: str | None = None) -> list[ServedModel]:
        names = sorted(self._routes) if name is None else [name]
        return [model for name in names for _, model in sorted(self._routes.get(name, {}).items())]

    def loaded(self, name: str, version: int) -> ServedModel | None:
        return self._routes.get(name, {}).get(version)

    def resolve(self, name: str, version: str | None = None) -> ServedModel:
        """Take a ticket or submit before the next ``await``; a swap then waits for the request."""
        if versions := self._routes.get(name):
            number = (self.pins.get(name) or max(versions)) if version is None else parse_version(version)
            if number in versions:
                return versions[number]
        raise self._explain_absence(name, version)

    async def load(self, source: Source) -> ServedModel:
        """Warms a version up, then routes to it. One that it replaces drains; a failure changes nothing."""
        key = (source.name, source.version)
        async with self._changing[source.name]:
            self.loading.add(key)
            try:
                model = await self._warm_up(source)
            except LowbitError as error:
                self.failures[key] = str(error)
                _log.error("Cannot load %r version %d: %s", *key, error)
                raise
            finally:
                self.loading.discard(key)
            self.failures.pop(key, None)
            replaced = self.loaded(*key)
            self._routes.setdefault(source.name, {})[source.version] = model
        _log.info("Loaded %s (%s) from %s", model.label, model.manifest.precision, source.path)
        if replaced is not None:
            await self._retire(replaced)
        return model

    async def load_all(self, sources: Iterable[Source]) -> None:
        """Failures are recorded, not raised. Highest versions go first, so that no default changes midway."""

        async def load(source: Source) -> None:
            with contextlib.suppress(LowbitError):
                await self.load(source)

        ordered = sorted(sources, key=lambda source: -source.version)
        self.loading.update((source.name, source.version) for source in ordered)
        await asyncio.gather(*map(load, ordered))
        await asyncio.to_thread(self._cache.prune)

    async def unload(self, name: str, version: int) -> None:
        """Stops routing to a version, and returns once it has drained."""
        async with self._changing[name]:
            model = self.resolve(name, str(version))
            del self._routes[name][version]
            if not self._routes[name]:
                del self._routes[name]
        await self._retire(model)

    def abort(self) -> None:
        for model in self._alive:
            model.abort()

    async def close(self) -> None:
        await asyncio.gather(*(model.stop() for model in self._alive))

    async def _warm_up(self, source: Source) -> ServedModel:
        check_model_name(source.name)
        async with self._load_slots:
            copy = await asyncio.to_thread(self._cache.acquire, source.path)
            model = ServedModel(source, copy, self._settings)
            self._alive.add(model)
            try:
                await model.pool.start()
            except BaseException:
                await self._stop(model)
                raise
        return model

    async def _retire(self, model: ServedModel) -> None:
        try:
            await model.drain(self._settings.request_timeout_seconds)
        finally:
            await self._stop(model)
        await asyncio.to_thread(self._cache.prune)

    async def _stop(self, model: ServedModel) -> None:
        await model.stop()
        self._alive.discard(model)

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
