"""An HTTP response made of encoded buffers. A large one is sent in pieces, and never joined."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

JSON_TYPE = (b"content-type", b"application/json")

_PIECE_BYTES = 256 << 10


class LazyPart(Protocol):
    """A part that is encoded only when it is sent."""

    def __len__(self) -> int: ...
    def __bytes__(self) -> bytes: ...


class Reply(Response):
    def __init__(
        self,
        parts: Sequence[bytes | memoryview | LazyPart],
        headers: list[tuple[bytes, bytes]],
        status_code: int = 200,
    ) -> None:
        self._parts = parts
        self._size_bytes = sum(map(len, parts))
        self.status_code = status_code
        self.raw_headers = [*headers, (b"content-length", b"%d" % self._size_bytes)]
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if self._size_bytes <= _PIECE_BYTES:
            await send({"type": "http.response.body", "body": b"".join(map(bytes, self._parts))})
            return
        for each in self._parts:
            part = each if isinstance(each, memoryview) else bytes(each)
            for start in range(0, len(part), _PIECE_BYTES):
                piece = bytes(part[start : start + _PIECE_BYTES])
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)  # a fast reader never makes send wait
        await send({"type": "http.response.body"})
