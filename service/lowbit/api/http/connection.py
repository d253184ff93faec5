"""uvicorn's HTTP connection, with the limits that it lacks: header size, stalled peers and connection count.

It also serves a request that offers another protocol as plain HTTP/1.1, where uvicorn would lose its body.
This relies on uvicorn's internals, so pyproject.toml bounds its version and test_connection.py checks it.
"""

import asyncio
import sys
from typing import Any, ClassVar, cast

import httptools
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from lowbit.api.http.errors import HeadTooLargeError, StalledHeadError, error_body, error_reply, status_of
from lowbit.api.http.exchange import ARRIVED_BYTES
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import QueueFullError
from lowbit.serving.settings import ConnectionLimits

_CHECKS_IN_A_TIMEOUT = 4
_LEAST_PERIOD_SECONDS = 0.05
_HEADER_OVERHEAD_BYTES = len(": \r\n")
_PROBES = ("/v2/health/live", "/v2/health/ready", "/metrics")


class Connection(HttpToolsProtocol):
    limits: ClassVar[ConnectionLimits]
    reply_timeout_seconds: ClassVar[float]

    _head_bytes = 0  # read since the last that were part of a body, or that ended a head
    _refusal: LowbitError | None = None
    _stall: tuple[Any, ...] | None = None
    _stalled_seconds = 0.0
    _upgrade_offset: int | None = None  # where the parser stopped in the data, after a head with an upgrade

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _CoalescingTransport(transport))
        shortest = min(self.limits.header_timeout_seconds, self.reply_timeout_seconds)
        self._period = max(shortest / _CHECKS_IN_A_TIMEOUT, _LEAST_PERIOD_SECONDS)
        self._timer = self.loop.call_later(self._period, self._check_progress)
        if len(self.connections) > self.limits.max_connections:
            self.app, self.deadline = self._answer_only_probes, 0.0  # uvicorn closes it after one reply

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        while self._upgrade_offset is not None:
            rest, self._upgrade_offset = memoryview(data)[self._upgrade_offset :], None
            data = self._decline_upgrade() + rest
            self._head_bytes = len(data)
            super().data_received(data)
        if self._head_bytes > self.limits.max_header_bytes:
            self._refuse(self._too_large())

    def _should_upgrade(self) -> bool:
        """Makes uvicorn leave a request with any Upgrade header to ``handle_websocket_upgrade``."""
        return self.scope["method"] != "CONNECT"

    def handle_websocket_upgrade(self) -> None:
        (self._upgrade_offset,) = cast(httptools.HttpParserUpgrade, sys.exception()).args

    def _decline_upgrade(self) -> bytes:
        """Starts a new parser, and returns the last head without its Upgrade, to be parsed again."""
        parser, self.parser = self.parser, httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        start = b"%b %b HTTP/%b" % (parser.get_method(), self.url, parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *headers, b"", b""])

    def on_headers_complete(self) -> None:
        if self._head_bytes > self.limits.max_header_bytes:  # they may be mostly body
            sizes = (len(name) + len(value) + _HEADER_OVERHEAD_BYTES for name, value in self.headers)
            if len(self.url) + sum(sizes) > self.limits.max_header_bytes:
                self._refusal = self._too_large()
                raise self._refusal  # the parser stops, and uvicorn calls send_400_response
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self.cycle is not None and self.cycle.scope is self.scope:
            cast(Scope, self.scope)[ARRIVED_BYTES] = len(self.cycle.body)

    def send_400_response(self, msg: str) -> None:
        message = "The request is not valid HTTP/1.1; check for https:// or gRPC sent to a plain HTTP port."
        self._refuse(self._refusal or InvalidInputError(message))

    async def _answer_only_probes(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _PROBES:
            await self.config.loaded_app(scope, receive, send)
        else:
            message = "The server has too many connections; retry shortly, or raise --max-connections."
            await error_reply(QueueFullError(message), scope)(scope, receive, send)

    def _check_progress(self) -> None:
        """Drops a stalled peer. It runs on one timer for the connection, so that requests need none."""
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
            if self._stalled_seconds >= self.reply_timeout_seconds:
                self.transport.abort()
        elif self._stalled_seconds >= self.limits.header_timeout_seconds:
            if self.scope is not None and "method" not in self.scope:  # part of a head has come
                message = "The request's headers stalled; send faster or raise --header-timeout-seconds."
                self._refuse(StalledHeadError(message))
            self.transport.close()

    def _too_large(self) -> LowbitError:
        return HeadTooLargeError(
            f"The request's headers are over {self.limits.max_header_bytes} bytes; shorten them or raise"
            " --max-header-bytes."
        )

    def _refuse(self, error: LowbitError) -> None:
        cycle = self.cycle
        mid_reply = cycle is not None and cycle.response_started and not cycle.response_complete
        if not self.transport.is_closing() and not mid_reply:
            body = error_body(error)
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status_of(error)] + head % len(body) + body)
        self.transport.close()


class _CoalescingTransport:
    """Sends a reply's head and body in one system call: a write waits for the next, or for the loop."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._held = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._held:
            held, self._held = self._held, b""
            self._transport.write(held + data)
        elif data:
            self._held = data
            self._call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        if self._held and not self.is_closing():
            self.write(b"")


def limited_connection(limits: ConnectionLimits, reply_timeout_seconds: float) -> type[Connection]:
    """A connection class with these limits. uvicorn takes a class, and passes it nothing of ours."""
    values = {"limits": limits, "reply_timeout_seconds": reply_timeout_seconds}
    return type("LimitedConnection", (Connection,), values)
