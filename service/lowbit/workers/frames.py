"""The framing of messages on the socket between the server and a worker.

A frame is two sizes, the message in MessagePack, then the bytes of each array in it. Every part starts on
an aligned offset, so the receiver uses arrays where they land and the sender never copies a large one.
"""

import struct
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

_SIZES = struct.Struct("<QQ")  # of the whole frame, and of its message
_ALIGNMENT_BYTES = 16
_PADDING = [bytes(-size % _ALIGNMENT_BYTES) for size in range(_ALIGNMENT_BYTES)]
_JOIN_BELOW_BYTES = 256 << 10

Message = TypeVar("Message")


class FrameEncoder:
    def __init__(self) -> None:
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._append_array)
        self._parts: list[Any] = []
        self._size_bytes = 0

    def encode(self, message: msgspec.Struct) -> list[bytes | memoryview]:
        """Returns buffers to write in order; they may be views of the message's arrays."""
        self._parts, self._size_bytes = [], 0
        text = self._encoder.encode(message)
        padding = _PADDING[len(text) % _ALIGNMENT_BYTES]
        size_bytes = _SIZES.size + len(text) + len(padding) + self._size_bytes
        parts, self._parts = [_SIZES.pack(size_bytes, len(text)), text, padding, *self._parts], []
        if size_bytes < _JOIN_BELOW_BYTES:
            return [b"".join(parts)]
        return [memoryview(part).cast("B") for part in parts if len(part)]

    def _append_array(self, array: np.ndarray) -> tuple[str, tuple[int, ...], list[str] | None]:
        if array.dtype.hasobject:
            return "O", array.shape, array.ravel().tolist()
        padding = _PADDING[array.nbytes % _ALIGNMENT_BYTES]
        self._parts += (array.ravel(), padding)
        self._size_bytes += array.nbytes + len(padding)
        return array.dtype.char, array.shape, None


class FrameDecoder(Generic[Message]):
    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type, dec_hook=self._take_array)
        self._leftover = b""  # too short to hold a frame's sizes
        self._partial: memoryview | None = None
        self._filled_bytes = 0
        self._frame = memoryview(b"")
        self._offset = 0

    def feed(self, data: bytes) -> Iterator[Message]:
        """Yields the messages that ``data`` completes."""
        view = memoryview(self._leftover + data)
        self._leftover = b""
        while view:
            if self._partial is None:
                if len(view) < _SIZES.size:
                    self._leftover = bytes(view)
                    return
                size_bytes = _SIZES.unpack_from(view)[0]
                if size_bytes <= len(view):
                    yield self._decode(view[:size_bytes])
                    view = view[size_bytes:]
                    continue
                self._partial, self._filled_bytes = np.empty(size_bytes, np.uint8).data, 0
            piece = view[: len(self._partial) - self._filled_bytes]
            self._partial[self._filled_bytes : self._filled_bytes + len(piece)] = piece
            view = view[len(piece) :]
            yield from self.advance(len(piece))

    def gap(self) -> memoryview | None:
        """The unfilled part of the current frame. A reader may receive into it and call ``advance``."""
        return None if self._partial is None else self._partial[self._filled_bytes :]

    def advance(self, size_bytes: int) -> Iterator[Message]:
        self._filled_bytes += size_bytes
        if self._partial is not None and self._filled_bytes == len(self._partial):
            frame, self._partial = self._partial, None
            yield self._decode(frame)

    def _decode(self, frame: memoryview) -> Message:
        end = _SIZES.size + _SIZES.unpack_from(frame)[1]
        self._frame, self._offset = frame, end + -end % _ALIGNMENT_BYTES
        message: Message = self._decoder.decode(frame[_SIZES.size : end])
        self._frame = memoryview(b"")
        return message

    def _take_array(self, _: type, header: Any) -> np.ndarray:
        dtype, shape, strings = header
        if strings is not None:
            return np.array(strings, object).reshape(shape)
        array = np.ndarray(shape, dtype, self._frame, self._offset)
        self._offset += array.nbytes + -array.nbytes % _ALIGNMENT_BYTES
        return array if array.flags.aligned else array.copy()  # a read may start anywhere in the stream
