"""The running service: everything that routes act on, with its start and its end."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from lowbit.serving.discovery import discover
from lowbit.serving.errors import NotReadyError
from lowbit.serving.prometheus import build_collectors
from lowbit.serving.registry import Registry
from lowbit.serving.settings import Settings

_log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        """Raises at once for a wrong path or a data folder that cannot be written."""
        self.settings = settings
        self.sources = discover(settings.paths)
        self.registry = Registry(settings)
        self.collectors = build_collectors(self.registry)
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

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Models load in the background, so that liveness probes are answered meanwhile."""
        starting = asyncio.create_task(self._start())
        try:
            yield
        finally:
            self.stopping = True
            starting.cancel()
            await asyncio.wait([starting])
            await self.registry.close()

    async def _start(self) -> None:
        try:
            await self.registry.load_all(self.sources)
        except Exception:
            _log.exception("Loading the models failed")
        self.started.set()
