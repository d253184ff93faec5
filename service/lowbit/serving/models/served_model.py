"""One version of one model, as it is served: its bundle, queue, workers and metrics."""

import asyncio
import logging
from pathlib import Path

from lowbit.bundle.reader import Bundle
from lowbit.runtime.batching import batching_for
from lowbit.runtime.quota import cpu_quota
from lowbit.serving.errors import NotReadyError
from lowbit.serving.models.variables import ModelVariables
from lowbit.serving.scheduling.admission import Admission
from lowbit.serving.scheduling.batcher import Batcher
from lowbit.serving.scheduling.dispatcher import Dispatcher, Host
from lowbit.serving.settings import QueueLimits, WorkerSettings
from lowbit.serving.storage.discovery import Source
from lowbit.serving.storage.variable_store import VariableStore
from lowbit.serving.telemetry.metrics import ModelMetrics
from lowbit.workers.messages import Load
from lowbit.workers.pool import PoolConfig

_log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.02


class ServedModel:
    def __init__(
        self,
        data_dir: Path,
        settings: WorkerSettings,
        queue: QueueLimits,
        max_output_bytes: int,
        host: Host,
        source: Source,
        bundle: Bundle,
    ) -> None:
        self.source = source
        self.name = source.name
        self.version = source.version
        self.label = f"{source.name!r} version {source.version}"
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.last_accepted_shapes: dict[str, tuple[int, ...]] | None = None
        self.input_dtypes = {spec.name: spec.numpy_dtype for spec in self.manifest.inputs}
        self.output_names = tuple(spec.name for spec in self.manifest.outputs)
        self.batching = batching_for(self.manifest) if settings.max_batch_size > 1 else None
        self.max_batch_size = settings.max_batch_size if self.batching else 1
        self.metrics = ModelMetrics()
        self.admission = Admission(queue.max_queue_requests, queue.max_queue_bytes)
        self.request_timeout_seconds = queue.request_timeout_seconds
        threads = settings.threads or 1
        config = PoolConfig(
            self.label,
            Load(str(self.bundle.path), threads, max_output_bytes, settings.max_worker_memory_bytes),
            min_workers=settings.workers or 1,
            max_workers=settings.workers or max(1, cpu_quota() // threads),
            idle_seconds=settings.idle_seconds,
            load_timeout_seconds=settings.load_timeout_seconds,
        )
        max_overtakes = queue.max_queue_requests // 2
        self._batcher = Batcher(
            self.batching, settings.max_batch_size, settings.batches_per_step, max_overtakes
        )
        self.dispatcher = Dispatcher(config, self._batcher, settings, self.metrics, host)
        self.pool = self.dispatcher.pool
        values = VariableStore(data_dir, self.name, self.bundle.digest)
        self.variables = ModelVariables(self.bundle, values, self.pool)
        self._stopped = False

    async def start(self) -> None:
        """Returns once the first workers are warm. Raises BundleError if one will not load."""
        await self.pool.start()
        if self.batching and (reason := self.pool.reason_not_to_batch):
            _log.warning("Requests to %s are run one at a time: %s.", self.label, reason)
            self.batching, self.max_batch_size = None, 1
            self._batcher.stop_batching()

    @property
    def ready(self) -> bool:
        return not self._stopped and self.pool.down_reason is None

    def check_ready(self) -> None:
        if self._stopped:
            raise NotReadyError(f"Model {self.label} has been stopped; retry the request.")
        if self.pool.down_reason is not None:
            raise NotReadyError(f"The workers of {self.label} keep dying: {self.pool.down_reason}")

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
