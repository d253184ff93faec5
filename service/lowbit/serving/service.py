"""The running service: everything that routes act on, with its start and its end."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from lowbit.errors import BundleError
from lowbit.serving.errors import NotReadyError
from lowbit.serving.jobs.desk import Jobs
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.repository import Repository
from lowbit.serving.models.watcher import watch
from lowbit.serving.settings import Settings
from lowbit.serving.storage.model_store import Shelf
from lowbit.serving.storage.staging import Staging
from lowbit.serving.telemetry.prometheus import build_collectors

_log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        """Raises at once for a wrong path or a data folder that cannot be written."""
        self.settings = settings
        shelf = Shelf(settings)
        self.registry = Registry(settings)
        self.repository = Repository(shelf, self.registry, settings)
        self.staging = Staging(settings.data_dir)
        self.jobs = Jobs(settings, self.registry, self.repository, self.staging, lambda: self.stopping)
        self.registry.drain_jobs = self.jobs.drain
        self.collectors = build_collectors(self.registry, self.jobs.runner)
        self.started = asyncio.Event()
        """Set once every model found at start-up has loaded or failed."""
        self.stopping = False

    def check_ready(self) -> None:
        """One broken model leaves the server ready, since the others still serve."""
        if self.stopping:
            raise NotReadyError("The server is shutting down; use another replica.")
        if not self.started.is_set():
            raise NotReadyError("The server is still loading its models; retry shortly.")
        models = self.registry.models()
        if models and not any(model.ready for model in models):
            raise NotReadyError("No model can keep a worker running; see the server's log.")

    async def wait_for_models(self) -> None:
        """Raises if none loads. With uploads alone it does not, or nobody could replace a broken one."""
        await self.started.wait()
        failures = self.registry.failures
        if self.settings.paths and failures and not self.registry.models():
            raise BundleError(f"No model could be loaded. {next(iter(failures.values()))}")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Models load in the background, so that liveness probes are answered meanwhile."""
        background = asyncio.create_task(self._run())
        try:
            yield
        finally:
            self.stopping = True
            background.cancel()
            await asyncio.wait([background])
            await self.registry.close()
            self.jobs.close()

    async def _run(self) -> None:
        try:
            await asyncio.to_thread(self.staging.sweep)
            await self.repository.follow_disk()
            await self.registry.prune_cache()
        except Exception:
            _log.exception("Loading the models failed")
        self.started.set()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.jobs.run())
            if self.settings.watch:
                tasks.create_task(watch(self.repository, self.registry, self.settings.watch_seconds))
