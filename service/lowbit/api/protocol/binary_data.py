"""A tensor as raw bytes. Each BYTES element has a 4-byte length."""

import math
import struct

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.serving.datatypes import DATATYPES

_LENGTH = struct.Struct("<I")
_COPY_BELOW_BYTES = 32 << 10  # a view takes longer to make than such a copy


def decode_binary(name: str, data: memoryview, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """The array in these bytes. It may be a view of them, and so read-only and unaligned."""
    count = math.prod(shape)
    if dtype.hasobject:
        return np.array(_decode_strings(name, data, count), object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidInputError(
            f"Input {name!r} is {DATATYPES[dtype]} of shape {list(shape)}, which takes"
            f" {count * dtype.itemsize} bytes, but its binary data has {len(data)}."
        )
    if dtype.kind == "b":  # operators assume that true is exactly 1
        return np.ndarray(shape, np.uint8, data).astype(np.bool_)
    return np.ndarray(shape, dtype, data)


def encode_binary(array: np.ndarray) -> bytes | memoryview:
    if not array.dtype.hasobject:
        return array.tobytes() if array.nbytes < _COPY_BELOW_BYTES else array.ravel().view(np.uint8).data
    encoded = map(str.encode, array.ravel().tolist())
    return b"".join([_LENGTH.pack(len(element)) + element for element in encoded])


def decode_string(name: str, index: int, data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise InvalidInputError(
            f"Element {index} of input {name!r} is not UTF-8; ONNX strings must be."
        ) from None


def _decode_strings(name: str, data: memoryview, count: int) -> list[str]:
    strings: list[str] = []
    end = 0
    while len(strings) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(decode_string(name, len(strings), data[start:end]))
    if len(strings) != count or end != len(data):
        raise InvalidInputError(
            f"The {len(data)} bytes of input {name!r} are not {count} BYTES elements; give each one a 4-byte"
            " little-endian length, then its bytes."
        )
    return strings
