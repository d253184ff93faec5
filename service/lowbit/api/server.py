"""Runs the application on uvicorn, with gRPC beside it, from binding the ports to an orderly exit."""

import asyncio
import contextlib
import gc
import importlib.util
import logging
import os
import resource
import signal
import socket
import sys
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from lowbit.api.access import is_loopback
from lowbit.api.app import create_app
from lowbit.api.http.connection import limited_connection
from lowbit.api.listeners import address_of, listen
from lowbit.api.tls import Certificate
from lowbit.errors import BundleError, InvalidInputError
from lowbit.kernels.library import active_isa
from lowbit.serving.service import Service
from lowbit.serving.settings import Settings
from lowbit.serving.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from lowbit.api.grpc.server import GrpcServer

_log = logging.getLogger(__name__)

_LAST_REPLIES_SECONDS = 2
_ABORTED_REPLIES_SECONDS = 0.1
_FOREVER_SECONDS = 10**8
_SWITCH_INTERVAL_SECONDS = 0.0005
_MAX_OPEN_FILES = 65536


def run_server(settings: Settings) -> None:
    """Serves until a signal stops the server. Raises if it cannot start, or if no model loads."""
    configure_logging(settings.server.log_format)
    active_isa()  # a broken kernel library or override is one error now, not one for each worker
    cert_file, key_file = settings.server.tls_cert_file, settings.server.tls_key_file
    has_grpc = settings.server.grpc_port is not None
    certificate = Certificate(cert_file, key_file, has_grpc) if cert_file and key_file else None
    if has_grpc and importlib.util.find_spec("grpc") is None:
        raise InvalidInputError(
            "--grpc-port needs grpcio; install lowbit with its grpc extra, as in `pip install '.[grpc]'`."
        )
    service = Service(settings)
    _tune_process()
    with listen(settings.server.host, settings.server.port) as listeners:
        scheme = "https" if certificate else "http"
        server = _Server(service, [f"{scheme}://{address_of(each)}" for each in listeners], certificate)
        server.run(listeners)
    if server.load_error is not None:
        raise server.load_error


class _Server(uvicorn.Server):
    def __init__(self, service: Service, urls: list[str], certificate: Certificate | None) -> None:
        settings = service.settings
        super().__init__(
            uvicorn.Config(
                create_app(service),
                loop="uvloop",
                http=limited_connection(settings.connections, settings.requests.body_timeout_seconds),
                ssl_context_factory=(lambda *_: certificate.context) if certificate else None,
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
        self._certificate = certificate
        self._grpc: GrpcServer | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if (port := self._service.settings.server.grpc_port) is not None:
            from lowbit.api.grpc.server import GrpcServer

            self._grpc = GrpcServer(self._service, port, self._certificate)
            await self._grpc.start()
        await super().startup(sockets)

    async def main_loop(self) -> None:
        settings = self._service.settings
        _log.info("Listening on %s", " and ".join(self._urls), extra={"fields": {"url": self._urls[0]}})
        if self._grpc is not None:
            addresses = self._grpc.addresses
            _log.info("gRPC is on %s", " and ".join(addresses), extra={"fields": {"address": addresses[0]}})
        if settings.access.api_key is None and not is_loopback(settings.server.host):
            _log.warning("Anyone who can reach this address can call the models; set --api-key to stop that")
        tasks = [asyncio.create_task(self._announce())]
        if self._certificate is not None:
            tasks.append(asyncio.create_task(self._certificate.watch()))
        await super().main_loop()
        for task in tasks:
            task.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the shutdown. Unlike uvicorn, it does not raise the signal again, so the exit code is 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = self._service.stopping = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._service.settings.server
        _log.info("Draining")
        grace_seconds = settings.shutdown_delay_seconds + settings.drain_seconds
        asyncio.get_running_loop().call_later(grace_seconds, self._service.registry.abort)
        if self._grpc is not None:
            # uvicorn waits for its tasks before it stops the service.
            draining = asyncio.create_task(self._drain_grpc(self._grpc))
            self.server_state.tasks.add(draining)
            draining.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)
        # After a second Ctrl-C, uvicorn leaves requests unanswered and the service running.
        if self.force_exit:
            self._service.registry.abort()
            await asyncio.sleep(_ABORTED_REPLIES_SECONDS)
            await self.lifespan.shutdown()
        if self._grpc is not None:
            await self._grpc.stop(None)
        _log.info("Stopped")

    async def _drain_grpc(self, server: "GrpcServer") -> None:
        settings = self._service.settings.server
        await asyncio.sleep(settings.shutdown_delay_seconds)
        await server.drain(min(settings.drain_seconds, _FOREVER_SECONDS) + _LAST_REPLIES_SECONDS / 2)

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
    # gRPC reads these as it loads. Our children exec, so its fork handlers would only hold them up; and its
    # own log has a line, not in our format, for each failed handshake.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # While a thread parses a large body, each of the event loop's system calls waits this long for the lock.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
