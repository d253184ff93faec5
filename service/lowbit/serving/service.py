"""The service: builds the registry, repository and jobs from the settings, and starts and stops them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from lowbit.errors import BundleError, LowbitError
from lowbit.serving.errors import NotReadyError
from lowbit.serving.jobs.compile import CompileJobs
from lowbit.serving.jobs.db.client import DatabaseClient
from lowbit.serving.jobs.service import JobService
from lowbit.serving.models.registry import Registry
from lowbit.serving.models.repository import Repository
from lowbit.serving.prometheus import build_collectors
from lowbit.serving.settings import Settings
from lowbit.serving.storage.model_store import ModelStore
from lowbit.serving.storage.staging import Staging
from lowbit.serving.telemetry.logs import ErrorLog

_log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        """Raises at once for a wrong path or a data folder that cannot be written."""
        self.settings = settings
        data_dir, queue = settings.repository.data_dir, settings.queue
        store = ModelStore(settings.repository.paths, data_dir)
        self.registry = Registry(data_dir, settings.workers, queue, settings.requests.max_tensor_bytes)
        self.repository = Repository(store, self.registry, data_dir)
        self.staging = Staging(data_dir)
        self._db = db = DatabaseClient(data_dir, settings.jobs)
        compiles = CompileJobs(db, self.repository, self.staging, data_dir, settings.compiles)
        self.jobs = JobService(db, self.registry, compiles, lambda: self.stopping)
        self.registry.drain_jobs = self.jobs.drain
        self.collectors = build_collectors(self.registry, self.jobs.runner)
        self.started = asyncio.Event()
        """Set once every model found at start-up has loaded or failed."""
        self.stopping = False

    def check_ready(self) -> None:
        """Raises unless the server can take traffic. One broken model among others leaves it ready."""
        if self.stopping:
            raise NotReadyError("The server is shutting down; use another replica.")
        if not self.started.is_set():
            raise NotReadyError("The server is still loading its models; retry shortly.")
        models = self.registry.models()
        if models and not any(model.ready for model in models):
            raise NotReadyError("No model can keep a worker running; see the server's log.")

    async def wait_for_models(self) -> None:
        """Waits for start-up. Raises if no model loads, unless all are uploads, which can be replaced."""
        await self.started.wait()
        failures = self.registry.failures
        if self.settings.repository.paths and failures and not self.registry.models():
            raise BundleError(f"No model could be loaded. {next(iter(failures.values()))}")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the service. Models load in the background, so that liveness probes are answered."""
        background = asyncio.create_task(self._run())
        try:
            yield
        finally:
            self.stopping = True
            background.cancel()
            await asyncio.wait([background])
            await self.registry.close()
            self._db.close()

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
            # --watch polls, since network file systems send no events for other machines' writes.
            if self.settings.repository.watch:
                seconds = self.settings.repository.watch_seconds
                tasks.create_task(self._watch_variables(seconds))
                while True:
                    await asyncio.sleep(seconds)
                    tasks.create_task(self.repository.follow_disk())  # a slow load must not hold up others

    async def _watch_variables(self, seconds: float) -> None:
        errors = ErrorLog(_log, "Keeping the variables' earlier values")
        while True:
            await asyncio.sleep(seconds)
            with errors.catching(LowbitError):
                await self.registry.refresh_variables()
