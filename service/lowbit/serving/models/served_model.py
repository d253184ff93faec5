"""One version of one model, as it is served: its bundle, queue, workers and metrics."""

import asyncio
import time

from lowbit.runtime.batching import Tensors, batching_for
from lowbit.runtime.quota import cpu_quota
from lowbit.serving.errors import NotReadyError
from lowbit.serving.models.variables import ModelVariables
from lowbit.serving.scheduling.admission import Admission
from lowbit.serving.scheduling.batcher import Batcher, Request
from lowbit.serving.scheduling.dispatcher import Dispatcher
from lowbit.serving.settings import Settings
from lowbit.serving.storage.bundle_cache import PrivateCopy
from lowbit.serving.storage.discovery import Source
from lowbit.serving.storage.variable_store import ValueStore
from lowbit.serving.telemetry.metrics import ModelMetrics
from lowbit.workers.messages import Load
from lowbit.workers.pool import PoolPlan

_DRAIN_POLL_SECONDS = 0.02


class ServedModel:
    def __init__(
        self, source: Source, copy: PrivateCopy, settings: Settings, active: set[Dispatcher]
    ) -> None:
        self.source = source
        self.name = source.name
        self.version = source.version
        self.label = f"{source.name!r} version {source.version}"
        self.bundle = copy.bundle
        self.manifest = copy.bundle.manifest
        self.output_names = tuple(spec.name for spec in self.manifest.outputs)
        self.batching = batching_for(self.manifest) if settings.max_batch_size > 1 else None
        self.metrics = ModelMetrics()
        self.admission = Admission(settings.max_queue_requests, settings.max_queue_bytes)
        threads = settings.threads or 1
        plan = PoolPlan(
            self.label,
            Load(
                str(self.bundle.path),
                threads,
                settings.max_tensor_bytes,
                settings.max_worker_memory_bytes,
            ),
            min_workers=settings.workers or 1,
            max_workers=settings.workers or max(1, cpu_quota() // threads),
            idle_seconds=settings.idle_seconds,
            load_timeout_seconds=settings.load_timeout_seconds,
        )
        batcher = Batcher(self.batching, settings.max_batch_size, settings.batches_per_step)
        self.dispatcher = Dispatcher(plan, batcher, settings, self.metrics, active)
        self.pool = self.dispatcher.pool
        values = ValueStore(settings.data_dir, self.name, self.bundle.digest)
        self.variables = ModelVariables(self.bundle, values, self.pool)
        self._copy = copy
        self._loop = asyncio.get_running_loop()
        self._stopped = False

    @property
    def ready(self) -> bool:
        return not self._stopped and self.pool.down_reason is None

    def check_ready(self) -> None:
        if self._stopped:
            raise NotReadyError(f"Model {self.label} has been stopped; retry the request.")
        if self.pool.down_reason is not None:
            raise NotReadyError(f"The workers of {self.label} keep dying: {self.pool.down_reason}")

    def submit(
        self, feeds: Tensors, outputs: tuple[str, ...], timeout_seconds: float, *, background: bool = False
    ) -> asyncio.Future[Tensors]:
        """Queues feeds that fit the signature. Cancelling the future drops the work if it has not begun."""
        self.check_ready()
        feeds = {spec.name: feeds[spec.name] for spec in self.manifest.inputs}
        now = time.monotonic()
        request = Request(feeds, outputs, self._loop.create_future(), now, now + timeout_seconds, background)
        self.dispatcher.submit(request)
        return request.reply

    async def drain(self) -> None:
        while self.admission.requests or self.dispatcher.busy:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def abort(self) -> None:
        """Fails what is in progress, and refuses anything new."""
        self._stopped = True
        self.dispatcher.fail_all(f"Model {self.label} was stopped before this request finished; retry it.")

    async def stop(self) -> None:
        self.abort()
        await self.pool.stop()
        await self.variables.close()
        self._copy.release()
