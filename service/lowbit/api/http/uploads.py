"""Uploads, written to disk as they arrive: a bare file, or the files of a multipart form."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from lowbit.api.http.exchange import Exchange
from lowbit.errors import InvalidInputError
from lowbit.serving.errors import TooLargeError
from lowbit.serving.storage.files import storing

_WRITE_BYTES = 1 << 20


async def receive_file(exchange: Exchange, path: Path) -> None:
    if exchange.headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
        raise InvalidInputError("The body is a form; send the bundle's own bytes, as curl's -T does.")
    with storing("the upload"), path.open("wb") as file:
        await _receive(exchange, file.write)


async def receive_form(exchange: Exchange, fields: Mapping[str, tuple[Path, int]]) -> set[str]:
    """Saves each field at its (path, size limit), never under the client's name. Returns those sent.

    An empty field counts as absent: browsers send one for each file that was not chosen.
    """
    kind, details = parse_options_header(exchange.headers.get(b"content-type", b""))
    if kind.lower() != b"multipart/form-data" or not details.get(b"boundary"):
        raise InvalidInputError("The body is not multipart/form-data; send it as curl's -F does.")
    try:
        with storing("the upload"), contextlib.closing(_Form(details[b"boundary"], fields)) as form:
            await _receive(exchange, form.parser.write)
    except FormParserError as error:
        raise InvalidInputError(f"The form is malformed ({error}); send it as curl's -F does.") from None
    if not form.ended:
        raise InvalidInputError("The form is cut short; send all of it.")
    return form.filled


async def _receive(exchange: Exchange, consume: Callable[[bytes], object]) -> None:
    """Passes the body to ``consume`` in a thread, and reads no more meanwhile."""
    pending = bytearray()
    async for piece in exchange.stream_body():
        pending += piece
        if len(pending) >= _WRITE_BYTES:
            await asyncio.to_thread(consume, bytes(pending))
            pending.clear()
    await asyncio.to_thread(consume, bytes(pending))


class _Form:
    def __init__(self, boundary: bytes, fields: Mapping[str, tuple[Path, int]]) -> None:
        self.filled: set[str] = set()
        self._seen: set[str] = set()
        self.ended = False
        self._fields = fields
        self._name = ""
        self._file: BinaryIO | None = None
        self._header, self._value = bytearray(), bytearray()
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin,
                "on_part_data": self._write,
                "on_part_end": self.close,
                "on_end": self._end,
            },
        )

    def close(self) -> None:
        file, self._file, self._name = self._file, None, ""
        if file is not None:
            file.close()

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = parse_options_header(bytes(self._value))[1].get(b"name", b"").decode("latin-1")
        self._header.clear()
        self._value.clear()

    def _begin(self) -> None:
        if self._name not in self._fields or self._name in self._seen:
            raise InvalidInputError(
                f"The form has an unexpected field {self._name!r}; it takes {list(self._fields)}, once each."
            )
        self._seen.add(self._name)

    def _write(self, data: bytes, start: int, end: int) -> None:
        if end > start:
            path, max_bytes = self._fields[self._name]
            if self._file is None:
                self._file = path.open("wb")
                self.filled.add(self._name)
            if self._file.tell() + end - start > max_bytes:
                raise TooLargeError(f"The field {self._name!r} is over {max_bytes} bytes; shorten it.")
            self._file.write(data[start:end])

    def _end(self) -> None:
        self.ended = True
