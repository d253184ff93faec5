"""One HTTP request in progress: its headers, its body within the limits, and whether its caller has left."""

import asyncio
import functools
import zlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from starlette.types import Message, Receive, Scope

from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import CallerGoneError, StalledBodyError, TooLargeError
from lowbit.serving.settings import RequestLimits

ARRIVED_BYTES = "lowbit.arrived_bytes"
"""In the scope once the whole body has come: the size of its unread part."""

_MIB = 1 << 20
_SLOW_SECONDS = 0.02
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32

Result = TypeVar("Result")


class Exchange:
    __slots__ = ("_receive", "error", "headers", "limits", "request_id", "scope", "size_limit")

    def __init__(self, scope: Scope, receive: Receive, limits: RequestLimits) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.request_id = ""
        self.error: LowbitError | None = None  # what it was answered with, for the log
        self._receive = receive
        self.limits = limits
        self.size_limit: tuple[int, str] = (limits.max_body_bytes, "--max-body-bytes")  # bytes, and the flag

    def size_header(self, name: bytes) -> int | None:
        text = self.headers.get(name)
        if text is None:
            return None
        if not text.isdigit() or len(text) > 20:
            raise InvalidInputError(f"The header {name.decode().title()} must be a number of bytes.")
        return int(text)

    def declared_bytes(self) -> int:
        """Content-Length, or 0 without it. Refuses a body over the limit before any of it is read."""
        size_bytes = self.size_header(b"content-length") or 0
        if size_bytes > self.size_limit[0]:
            raise _too_large("The body is", *self.size_limit)
        return size_bytes

    def expect_upload(self) -> None:
        """Applies the limit for uploads instead, and refuses a body that is declared to be over it."""
        self.size_limit = (self.limits.max_upload_bytes, "--max-upload-bytes")
        self.declared_bytes()

    def stream_body(self) -> AsyncIterator[bytes]:
        """The body in decompressed pieces, within the limits on its size and speed."""
        self.declared_bytes()
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return self._receive_body()
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise InvalidInputError(
                f"Content-Encoding {encoding.decode('latin-1')!r} is not supported; use gzip or deflate."
            )
        return _decompress(self._receive_body(), self.limits.max_decompressed_bytes)

    async def wait(self, work: asyncio.Future[Result]) -> Result:
        """Awaits ``work``, and fails it if the caller hangs up. Call it once the body has been read."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if not work.done():
                work.set_exception(CallerGoneError("The caller left before the reply was ready."))

        def start_watching() -> None:
            watcher = asyncio.create_task(watch())
            work.add_done_callback(lambda _: watcher.cancel())

        pending = _when_slow(work.get_loop(), start_watching)
        try:
            return await work
        finally:
            pending.discard(start_watching)

    async def _receive_body(self) -> AsyncIterator[bytes]:
        if 0 < self.scope.get(ARRIVED_BYTES, 0) <= self.size_limit[0]:  # so it cannot stall
            yield (await self._receive_part())["body"]
            return
        loop, seconds = asyncio.get_running_loop(), self.limits.body_timeout_seconds
        received_bytes, more, deadline = 0, True, loop.time() + seconds
        while more:
            timeout = asyncio.Timeout(None)
            pending = _when_slow(loop, start_timeout := functools.partial(timeout.reschedule, deadline))
            try:
                async with timeout:
                    message = await self._receive_part()
            except TimeoutError:
                raise StalledBodyError(
                    f"The body stalled at byte {received_bytes}; send faster or raise --body-timeout-seconds."
                ) from None
            finally:
                pending.discard(start_timeout)
            piece, more = message.get("body", b""), message.get("more_body", False)
            received_bytes += len(piece)
            if received_bytes > self.size_limit[0]:
                raise _too_large("The body is", *self.size_limit)
            yield piece
            if received_bytes % _MIB < len(piece):  # each MiB gets the whole time
                deadline = loop.time() + seconds

    async def _receive_part(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise CallerGoneError("The caller left before sending the whole body.")
        return message


def _when_slow(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> set[Callable[[], None]]:
    """Calls back in one to two _SLOW_SECONDS, unless the callback is discarded from the returned set.

    Most requests end sooner, and timers of their own would add a tenth to the time that they take here.
    """
    pending = _shared_timer(loop, loop.time() // _SLOW_SECONDS)
    pending.add(callback)
    return pending


@functools.lru_cache(maxsize=1)
def _shared_timer(loop: asyncio.AbstractEventLoop, period: float) -> set[Callable[[], None]]:
    pending: set[Callable[[], None]] = set()
    loop.call_later(2 * _SLOW_SECONDS, lambda: [callback() for callback in pending])
    return pending


async def _decompress(pieces: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    stream, size_bytes = zlib.decompressobj(_ZLIB_OR_GZIP), 0
    async for data in pieces:
        piece = b""
        while data or (len(piece) == _MIB and not stream.eof):
            if stream.eof:  # gzip allows several members in a row
                stream = zlib.decompressobj(_ZLIB_OR_GZIP)
            try:
                piece = stream.decompress(data, _MIB)
            except zlib.error as error:
                raise InvalidInputError(
                    f"The body does not decompress ({error}); check its Content-Encoding."
                ) from None
            size_bytes += len(piece)
            if size_bytes > max_bytes:
                raise _too_large("The body expands to", max_bytes, "--max-decompressed-bytes")
            yield piece
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            await asyncio.sleep(0)
    if not stream.eof:
        raise InvalidInputError("The compressed body is cut short; send all of it.")


def _too_large(subject: str, max_bytes: int, flag: str) -> TooLargeError:
    return TooLargeError(f"{subject} over {max_bytes} bytes; split the request or raise {flag}.")
