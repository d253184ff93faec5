"""Runs the application on uvicorn, from binding the port to an orderly exit."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from types import FrameType

import uvicorn

from lowbit.api.access import is_loopback
from lowbit.api.app import create_app
from lowbit.api.http.connection import limited_connection
from lowbit.api.listeners import listen, url_of
from lowbit.errors import BundleError
from lowbit.kernels.library import active_isa
from lowbit.serving.service import Service
from lowbit.serving.settings import Settings
from lowbit.serving.telemetry.logs import configure_logging

_log = logging.getLogger(__name__)

_LAST_REPLIES_SECONDS = 2
_FOREVER_SECONDS = 10**8
_SWITCH_INTERVAL_SECONDS = 0.0005
_MAX_OPEN_FILES = 65536


def run_server(settings: Settings) -> None:
    """Serves until a signal stops the server. Raises if it cannot start, or if no model loads."""
    configure_logging(settings.server.log_format)
    active_isa()  # a broken kernel library or override is one error now, not one for each worker
    service = Service(settings)
    _tune_process()
    with listen(settings.server.host, settings.server.port) as listeners:
        server = _Server(service, [url_of(each) for each in listeners])
        server.run(listeners)
    if server.load_error is not None:
        raise server.load_error


class _Server(uvicorn.Server):
    def __init__(self, service: Service, urls: list[str]) -> None:
        settings = service.settings
        super().__init__(
            uvicorn.Config(
                create_app(service),
                loop="uvloop",
                http=limited_connection(settings.connections, settings.requests.body_timeout_seconds),
                ws="none",
                lifespan="on",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=settings.connections.keep_alive_seconds,
                timeout_lame_duck=settings.server.shutdown_delay_seconds,
                timeout_graceful_shutdown=int(min(settings.server.drain_seconds, _FOREVER_SECONDS))
                + _LAST_REPLIES_SECONDS,
            )
        )
        self.load_error: BundleError | None = None
        self._service = service
        self._urls = urls

    async def main_loop(self) -> None:
        settings = self._service.settings
        _log.info("Listening on %s", " and ".join(self._urls), extra={"fields": {"url": self._urls[0]}})
        if settings.access.api_key is None and not is_loopback(settings.server.host):
            _log.warning("Anyone who can reach this address can call the models; set --api-key to stop that")
        announcing = asyncio.create_task(self._announce())
        await super().main_loop()
        announcing.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the shutdown. Unlike uvicorn, it does not raise the signal again, so the exit code is 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._service.stopping = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._service.settings.server
        _log.info("Draining")
        grace_seconds = settings.shutdown_delay_seconds + settings.drain_seconds
        asyncio.get_running_loop().call_later(grace_seconds, self._service.registry.abort)
        await super().shutdown(sockets)
        _log.info("Stopped")

    async def _announce(self) -> None:
        try:
            await self._service.wait_for_models()
        except BundleError as error:
            self.load_error, self.should_exit = error, True
            return
        names = sorted({model.name for model in self._service.registry.models()})
        gc.freeze()  # later collections need not walk the web stack's objects
        _log.info("Ready at %s with %s", self._urls[0], ", ".join(names) or "no models")


def _tune_process() -> None:
    # While a thread parses a large body, each of the event loop's system calls waits this long for the lock.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
