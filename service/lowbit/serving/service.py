"""The service: builds the registry, repository and jobs from the settings, and starts and stops them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from lowbit.errors import BundleError
from lowbit.serving.background import Background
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

_RESTART_SECONDS = 1.0
_CLEANUP_SECONDS = 5.0


class Service:
    def __init__(self, settings: Settings) -> None:
        """Raises at once for a wrong path or a data folder that cannot be written."""
        self.settings = settings
        data_dir, queue = settings.repository.data_dir, settings.queue
        store = ModelStore(settings.repository.paths, data_dir)
        self._background = background = Background()
        self.registry = Registry(
            data_dir, settings.workers, queue, settings.requests.max_tensor_bytes, background
        )
        self.repository = Repository(store, self.registry, data_dir, background)
        self.staging = Staging(data_dir)
        self._db = db = DatabaseClient(data_dir, settings.jobs)
        self._compiles = CompileJobs(db, self.repository, self.staging, data_dir, settings.compiles)
        self.jobs = JobService(db, self.registry, self._compiles, background, lambda: self.stopping)
        self.registry.jobs = self.jobs
        self.collectors = build_collectors(self.registry, self.jobs.runner, background)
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
        self._background.spawn("start", self._start())
        try:
            yield
        finally:
            self.stopping = True
            await self._background.close()
            await self.registry.close()
            self._db.close()

    async def _start(self) -> None:
        await self._background.spawn("start", self._load_models())
        self.started.set()
        repeat, repository = self._background.repeat, self.settings.repository
        repeat("jobs", self.jobs.run, _RESTART_SECONDS)
        # Again and again, since other servers leave things behind too, or are using them at first.
        for step in (
            self.registry.prune_cache,
            self.repository.discard_deleted_variables,
            self._compiles.sweep,
        ):
            repeat("cleanup", step, _CLEANUP_SECONDS)
        if repository.watch:  # it polls, since network file systems send no events for others' writes
            repeat("watch", self.repository.follow_disk, repository.watch_seconds)
            repeat("watch_variables", self.registry.refresh_variables, repository.watch_seconds)

    async def _load_models(self) -> None:
        await asyncio.to_thread(self.staging.sweep)
        following = await self.repository.follow_disk()
        await following
