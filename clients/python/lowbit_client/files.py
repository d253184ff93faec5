"""Files on their way to and from the server. They stream, so a model is never whole in memory."""

import contextlib
import io
import os
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import BinaryIO

import httpx2

from lowbit_client.errors import InvalidInputError

FilePath = str | os.PathLike[str]

_PIECE_BYTES = 1 << 20


class FileStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size_bytes = file.seek(0, os.SEEK_END)

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while piece := self._file.read(_PIECE_BYTES):
            yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


def open_source(argument: str, source: FilePath | bytes) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise InvalidInputError(f"{argument} is a {type(source).__name__}; pass a file's path or its bytes.")
    try:
        return Path(source).expanduser().open("rb")
    except OSError as error:
        raise InvalidInputError(
            f"Cannot read {argument} {str(source)!r} ({error.strerror}); pass the path of a local file."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is written appears at ``path`` only once it is whole."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with unfinished.open("xb") as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
