"""Limits on a connection itself, which the application never sees: heads, silent peers, and their number."""

import asyncio
from typing import Any, ClassVar

import orjson
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from lowbit.api.errors import HeadTooLargeError, StalledHeadError, error_reply, status_of
from lowbit.api.http.connection import Connection
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import QueueFullError
from lowbit.serving.settings import Settings

_CHECKS_IN_A_TIMEOUT = 4
_LEAST_PERIOD_SECONDS = 0.05
_HEADER_OVERHEAD_BYTES = len(": \r\n")
_PROBES = ("/v2/health/live", "/v2/health/ready", "/metrics")


class _Guarded(Connection):
    settings: ClassVar[Settings]

    _bare_bytes = 0  # read since the last that were part of a body, or that ended a head
    _refusal: LowbitError | None = None
    _stall: tuple[Any, ...] | None = None
    _stalled_seconds = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        settings = self.settings
        self._max_head_bytes = settings.max_header_bytes
        shortest = min(settings.header_timeout_seconds, settings.body_timeout_seconds)
        self._period = max(shortest / _CHECKS_IN_A_TIMEOUT, _LEAST_PERIOD_SECONDS)
        self._timer = self.loop.call_later(self._period, self._check_progress)
        if len(self.connections) > settings.max_connections:
            self.app, self.deadline = self._answer_only_probes, 0.0  # uvicorn closes it after one reply

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._bare_bytes += len(data)
        super().data_received(data)
        if self._bare_bytes > self._max_head_bytes:
            self._refuse(self._too_large())

    def on_headers_complete(self) -> None:
        if self._bare_bytes > self._max_head_bytes:  # they may be mostly body
            sizes = (len(name) + len(value) + _HEADER_OVERHEAD_BYTES for name, value in self.headers)
            if len(self.url) + sum(sizes) > self._max_head_bytes:
                self._refusal = self._too_large()
                raise self._refusal  # the parser stops, and uvicorn calls send_400_response
        self._bare_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bare_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(self._refusal or InvalidInputError("The request is not valid HTTP/1.1; use http://."))

    async def _answer_only_probes(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _PROBES:
            await self.config.loaded_app(scope, receive, send)
        else:
            message = "The server has too many connections; retry shortly, or raise --max-connections."
            await error_reply(QueueFullError(message))(scope, receive, send)

    def _check_progress(self) -> None:
        """A timer for each connection, so that a request costs none."""
        self._timer = self.loop.call_later(self._period, self._check_progress)
        cycle, unsent_bytes = self.cycle, self.transport.get_write_buffer_size()
        stall: tuple[Any, ...] | None = None
        if unsent_bytes:
            stall = (cycle, unsent_bytes, cycle and cycle.expected_content_length)
        elif (cycle is None or cycle.response_complete) and self.timeout_keep_alive_task is None:
            stall = (cycle,)
        self._stalled_seconds = self._stalled_seconds + self._period if stall and stall == self._stall else 0
        self._stall = stall
        if unsent_bytes:
            if self._stalled_seconds >= self.settings.body_timeout_seconds:
                self.transport.abort()
        elif self._stalled_seconds >= self.settings.header_timeout_seconds:
            if self.scope is not None and "method" not in self.scope:  # part of a head has come
                message = "The request's headers stalled; send faster or raise --header-timeout-seconds."
                self._refuse(StalledHeadError(message))
            self.transport.close()

    def _too_large(self) -> LowbitError:
        return HeadTooLargeError(
            f"The request's headers are over {self._max_head_bytes} bytes; shorten them or raise"
            " --max-header-bytes."
        )

    def _refuse(self, error: LowbitError) -> None:
        cycle = self.cycle
        mid_reply = cycle is not None and cycle.response_started and not cycle.response_complete
        if not self.transport.is_closing() and not mid_reply:
            body = orjson.dumps({"error": str(error), "code": error.code})
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status_of(error)] + head % len(body) + body)
        self.transport.close()


def guarded_connection(settings: Settings) -> type[Connection]:
    """uvicorn takes a class, and passes it nothing of ours."""
    return type("GuardedConnection", (_Guarded,), {"settings": settings})
