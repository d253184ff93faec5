"""One HTTP request in progress: its headers, its body within the limits, and whether its caller has left."""

from __future__ import annotations  # or nested functions build their annotations on every request

import asyncio
import zlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Receive, Scope

from lowbit.api.errors import CallerGoneError, StalledBodyError
from lowbit.api.http.timeouts import SlowAlarm
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import TooLargeError
from lowbit.serving.settings import Settings

_MIB = 1 << 20
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32

Result = TypeVar("Result")
Sink = Callable[[bytes], object]


class Exchange:
    __slots__ = ("_alarm", "_receive", "_settings", "error", "headers", "request_id", "scope")

    def __init__(self, scope: Scope, receive: Receive, settings: Settings, alarm: SlowAlarm) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.request_id = ""
        self.error: LowbitError | None = None  # what it was answered with, for the log
        self._receive = receive
        self._settings = settings
        self._alarm = alarm

    def size_header(self, name: bytes) -> int | None:
        text = self.headers.get(name)
        if text is None:
            return None
        if not text.isdigit() or len(text) > 20:
            raise InvalidInputError(f"The header {name.decode().title()} must be a number of bytes.")
        return int(text)

    def declared_bytes(self, max_bytes: int, flag: str) -> int:
        """Content-Length, or 0 without it. Refuses a body over the limit before any of it is read."""
        size_bytes = self.size_header(b"content-length") or 0
        if size_bytes > max_bytes:
            raise _too_large("The body is", max_bytes, flag)
        return size_bytes

    async def read_body(
        self, charge: Callable[[int], None] | None = None, limit: tuple[int, str] | None = None
    ) -> bytes | bytearray:
        """The whole body, decompressed. ``charge`` hears of each piece first, and may raise.

        ``limit`` replaces the usual one with a number of bytes and the flag that sets it.
        """
        body: bytes | bytearray = b""

        def keep(piece: bytes) -> None:
            nonlocal body
            if charge is not None:
                charge(len(piece))
            if not body:
                body = piece
            elif isinstance(body, bytes):
                body = bytearray(body) + piece
            else:
                body += piece

        max_bytes, flag = limit or (self._settings.max_body_bytes, "--max-body-bytes")
        await self.stream_body(keep, max_bytes, flag)
        return body

    async def stream_body(
        self, sink: Sink, max_bytes: int, flag: str, pace: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Hands the body to ``sink`` in decompressed pieces, and awaits ``pace`` between reads.

        ``flag`` sets ``max_bytes``.
        """
        self.declared_bytes(max_bytes, flag)
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        inflater = None if encoding == b"identity" else _Inflater(encoding, self._settings)
        received_bytes = 0
        timeout = asyncio.Timeout(None)

        def restart_clock() -> None:
            if not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time() + self._settings.body_timeout_seconds)

        self._alarm.add(restart_clock)
        try:
            async with timeout:
                while True:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise CallerGoneError("The caller left before sending the whole body.")
                    piece = message.get("body", b"")
                    received_bytes += len(piece)
                    if received_bytes > max_bytes:
                        raise _too_large("The body is", max_bytes, flag)
                    if inflater is None:
                        sink(piece)
                    else:
                        await inflater.feed(piece, sink)
                    if not message.get("more_body"):
                        break
                    if received_bytes % _MIB < len(piece):
                        restart_clock()
                    if pace is not None:
                        await pace()
        except TimeoutError:
            raise StalledBodyError(
                f"The body stalled at byte {received_bytes}; send faster or raise --body-timeout-seconds."
            ) from None
        finally:
            self._alarm.discard(restart_clock)
        if inflater is not None:
            inflater.finish()

    async def wait(self, work: asyncio.Future[Result]) -> Result:
        """Awaits ``work``, and fails it if the caller hangs up. Call it once the body has been read."""
        watcher: asyncio.Task[None] | None = None

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if not work.done():
                work.set_exception(CallerGoneError("The caller left before the reply was ready."))

        def start_watching() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(watch())

        self._alarm.add(start_watching)
        try:
            return await work
        finally:
            self._alarm.discard(start_watching)
            if watcher is not None:
                watcher.cancel()


class _Inflater:
    def __init__(self, encoding: bytes, settings: Settings) -> None:
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise InvalidInputError(
                f"Content-Encoding {encoding.decode('latin-1')!r} is not supported; use gzip or deflate."
            )
        self._stream = zlib.decompressobj(_ZLIB_OR_GZIP)
        self._max_bytes = settings.max_decompressed_bytes
        self._size_bytes = 0

    async def feed(self, data: bytes, sink: Sink) -> None:
        piece = b""
        while data or (len(piece) == _MIB and not self._stream.eof):
            if self._stream.eof:  # gzip allows several members in a row
                self._stream = zlib.decompressobj(_ZLIB_OR_GZIP)
            try:
                piece = self._stream.decompress(data, _MIB)
            except zlib.error as error:
                raise InvalidInputError(
                    f"The body does not decompress ({error}); check its Content-Encoding."
                ) from None
            self._size_bytes += len(piece)
            if self._size_bytes > self._max_bytes:
                raise _too_large("The body expands to", self._max_bytes, "--max-decompressed-bytes")
            sink(piece)
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            await asyncio.sleep(0)

    def finish(self) -> None:
        if not self._stream.eof:
            raise InvalidInputError("The compressed body is cut short; send all of it.")


def _too_large(subject: str, max_bytes: int, flag: str) -> TooLargeError:
    return TooLargeError(f"{subject} over {max_bytes} bytes; split the request or raise {flag}.")
