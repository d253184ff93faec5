"""A tensor's ``data`` in JSON.

Numbers are converted in pieces, so no Python list of the whole tensor is built, and a thread that converts
a large one releases the interpreter lock between pieces.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np
import orjson

from lowbit.errors import InvalidInputError
from lowbit.serving.datatypes import DATATYPES

_PIECE_BYTES = 64 << 10
_PIECE_VALUES = 16 << 10
_COMMA = re.compile(b",")
_NOT_NESTING = bytes(set(range(256)) - set(b"[],"))
_NON_FINITE_NAMES = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)

_FLOATS = msgspec.json.Decoder(list[float | Literal["NaN", "Infinity", "-Infinity"]])
_INTEGERS = msgspec.json.Decoder(list[int], strict=False)  # 1.0 passes and 1.5 does not
_BOOLEANS = msgspec.json.Decoder(list[bool], strict=False)  # 0 and 1 pass


def decode_data(name: str, text: memoryview, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """``text`` is valid JSON: a flat array, or arrays nested as ``shape`` says."""
    count = math.prod(shape)
    if count > len(text):
        raise _wrong_count(name, shape, "fewer")
    if dtype.hasobject:
        return _decode_strings(name, text, shape)
    array = np.empty(count, dtype)
    nesting = []
    filled = 0
    for piece in _pieces(text):
        values = _parse_piece(name, piece.translate(None, b"[]"), dtype) if count else _empty_piece(piece)
        if filled + len(values) > count:
            raise _wrong_count(name, shape, "more")
        array[filled : filled + len(values)] = values
        filled += len(values)
        nesting.append(piece.translate(None, _NOT_NESTING))
    if filled != count:
        raise _wrong_count(name, shape, str(filled))
    found = b"".join(nesting)
    if count and found != _nesting((count,)) and found != _nesting(shape):
        raise _wrong_nesting(name, shape)
    return array.reshape(shape)


class DeferredText:
    """A piece of JSON that is encoded once to learn its length and again to be sent, and is not kept."""

    def __init__(self, lead: bytes, values: np.ndarray) -> None:
        self._lead, self._values = lead, values
        self._size_bytes = len(bytes(self))

    def __len__(self) -> int:
        return self._size_bytes

    def __bytes__(self) -> bytes:
        return _encode_after(self._lead, self._values)


def encode_data(array: np.ndarray, defer: bool = False) -> Iterator[bytes | DeferredText]:
    """Pieces of a flat JSON array. ``defer`` spends time to save memory."""
    flat = array.ravel()
    if flat.size <= _PIECE_VALUES:
        yield _encode_piece(flat)
        return
    for start in range(0, flat.size, _PIECE_VALUES):
        lead, values = b"," if start else b"[", flat[start : start + _PIECE_VALUES]
        yield DeferredText(lead, values) if defer else _encode_after(lead, values)
    yield b"]"


def _encode_after(lead: bytes, values: np.ndarray) -> bytes:
    return lead + _encode_piece(values)[1:-1]


def _encode_piece(values: np.ndarray) -> bytes:
    if values.dtype.hasobject:
        return orjson.dumps(values.tolist())
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    if values.dtype.kind == "f" and b"n" in text:  # orjson writes null for what is not finite
        odd = values[~np.isfinite(values)]
        names = _NON_FINITE_NAMES[np.isposinf(odd) + 2 * np.isneginf(odd)]
        text = text.replace(b"null", b"%b") % tuple(names)
    return text


def _pieces(text: memoryview) -> Iterator[bytes]:
    """Cuts the text after commas, so that no number is divided."""
    start = 0
    while start < len(text):
        comma = _COMMA.search(text, start + _PIECE_BYTES)
        end = comma.end() if comma else len(text)
        yield bytes(text[start:end])
        start = end


def _empty_piece(piece: bytes) -> np.ndarray:
    """The values in a piece of an empty tensor: none, or a dummy if it wrongly holds any."""
    return np.empty(1 if piece.translate(None, b"[], \t\r\n") else 0)


def _parse_piece(name: str, numbers: bytes, dtype: np.dtype) -> np.ndarray:
    text = b"[%b]" % numbers.removesuffix(b",")
    try:
        if dtype.kind == "f":
            floats = _FLOATS.decode(text)
            with np.errstate(over="raise"):
                return np.fromiter(floats, np.float64, len(floats)).astype(dtype)
        if b'"' in text or b"null" in text:
            raise msgspec.DecodeError
        integers = (_BOOLEANS if dtype.kind == "b" else _INTEGERS).decode(text)
        return np.fromiter(integers, dtype, len(integers))
    except (msgspec.DecodeError, FloatingPointError, OverflowError, UnicodeDecodeError):
        raise InvalidInputError(
            f"Input {name!r} has a value that {DATATYPES[dtype]} cannot hold; send {_describe_values(dtype)}."
        ) from None


def _describe_values(dtype: np.dtype) -> str:
    if dtype.kind == "b":
        return "true or false"
    if dtype.kind == "f":
        return f'numbers up to {np.finfo(dtype).max:.5g} in size, or "NaN", "Infinity" or "-Infinity"'
    return f"whole numbers from {np.iinfo(dtype).min} to {np.iinfo(dtype).max}"


def _nesting(shape: tuple[int, ...]) -> bytes:
    """The brackets and commas of an array of this shape."""
    text = b""
    for size in reversed(shape):
        text = b"[%b%b]" % ((text + b",") * (size - 1), text)
    return text


def _decode_strings(name: str, text: memoryview, shape: tuple[int, ...]) -> np.ndarray:
    nested: Any = str
    for _ in shape:
        nested = list[nested]
    for layout in (list[str], nested):
        try:
            array = np.array(msgspec.json.decode(text, type=layout), object)
        except ValueError:  # the other layout, a ragged one, or not text
            continue
        if array.size != math.prod(shape):
            raise _wrong_count(name, shape, str(array.size))
        if layout is nested and array.size and array.shape != shape:
            raise _wrong_nesting(name, shape)
        return array.reshape(shape)
    raise InvalidInputError(f"Input {name!r} is BYTES; send UTF-8 strings, flat or nested as {list(shape)}.")


def _wrong_count(name: str, shape: tuple[int, ...], found: str) -> InvalidInputError:
    return InvalidInputError(
        f"Input {name!r} has shape {list(shape)} and so needs {math.prod(shape)} values, but has {found}."
    )


def _wrong_nesting(name: str, shape: tuple[int, ...]) -> InvalidInputError:
    return InvalidInputError(
        f"The data of input {name!r} must be one flat array, or nested as {list(shape)}."
    )
