"""Runs the server's own application as Ray Serve replicas. A Serve config names ``lowbit.ray_serve:build``.

Ray places, routes to and replaces the replicas. Each has its own pools of workers; they agree through the
job database and the shared data folder.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray import serve  # type: ignore[import-not-found, unused-ignore]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowbit.api.app import create_app
from lowbit.errors import InvalidInputError
from lowbit.serving.service import Service
from lowbit.serving.settings import OPTIONS, Bytes, Settings, make_settings, parse_bytes
from lowbit.serving.telemetry.logs import configure_logging

_OWNED_BY_RAY = (
    "host",
    "port",
    "grpc_port",
    "tls_cert_file",
    "tls_key_file",
    "shutdown_delay_seconds",
    "drain_seconds",
    "keep_alive_seconds",
)
_OPTIONS = {name: field for name, field in OPTIONS.items() if name not in _OWNED_BY_RAY}


def build(args: dict[str, Any]) -> Any:
    """``args`` holds options of ``lowbit serve``. Each replica takes the rest from its LOWBIT_* variables."""
    settings = _read_settings(args, {})  # a mistake shows now, not in each replica's log
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="lowbit",
        max_replicas_per_node=1,  # its pools grow to the node's CPUs
        # Ray's default of 5 would starve the batcher. Above our own limit, overload gets our 429.
        max_ongoing_requests=2 * settings.queue.max_queue_requests,
        max_queued_requests=settings.queue.max_queue_requests,
        graceful_shutdown_timeout_s=settings.server.drain_seconds,
    )
    return deployment.bind(args)


def _read_settings(args: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    given = {name.replace("-", "_"): value for name, value in args.items()}
    for name in given.keys() - _OPTIONS.keys():
        if name in _OWNED_BY_RAY:
            raise InvalidInputError(f"Ray decides {name}; set it in the Serve config, outside args.")
        raise InvalidInputError(f"There is no option {name!r}; `lowbit serve --help` lists them.")
    inherited = {name: text for name in _OPTIONS if (text := environment.get(f"LOWBIT_{name.upper()}"))}
    # Ray's proxy may listen anywhere, so the admin routes are never open as they are on loopback.
    values: dict[str, Any] = {"host": "0.0.0.0", "watch": True}
    for name, value in (inherited | given).items():
        kind: Any = _OPTIONS[name].type
        if isinstance(value, str) and name == "paths":
            value = value.split(os.pathsep)
        elif isinstance(value, str) and kind in (Bytes, Bytes | None):
            value = parse_bytes(value)
        try:
            values[name] = TypeAdapter(kind).validate_python(value)
        except ValidationError as error:  # its own text would quote a key
            raise InvalidInputError(f"The option {name} is wrong: {error.errors()[0]['msg']}.") from None
    return make_settings(**values)


def _check_shared(settings: Settings) -> None:
    if settings.jobs.jobs_db is None:
        raise InvalidInputError(
            "Each replica would know only its own jobs; set LOWBIT_JOBS_DB on every node to a PostgreSQL URL."
        )
    if not all(path.is_absolute() for path in (settings.repository.data_dir, *settings.repository.paths)):
        raise InvalidInputError(
            "Replicas would not see the same models; give data_dir and paths as absolute paths that all"
            " nodes share."
        )


class _Replica:
    def __init__(self, args: dict[str, Any]) -> None:
        settings = _read_settings(args, os.environ)
        _check_shared(settings)
        configure_logging(settings.server.log_format)
        self._service = Service(settings)
        self._routes = create_app(self._service)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        self._service.check_ready()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        # Not a method, which uvicorn's lifespan runner would take for an ASGI 2 application.
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await self._routes(scope, receive, functools.partial(self._relay, send))

        return app

    async def _relay(self, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            await self._service.wait_for_models()  # Ray sends traffic as soon as it hears this
        elif message["type"] == "http.response.start":  # Ray's proxy adds the same id itself
            message["headers"] = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
        await send(message)
