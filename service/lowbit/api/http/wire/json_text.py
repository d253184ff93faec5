"""Checks and repairs on JSON text before it is parsed."""

import codecs
import re

import numpy as np

from lowbit.errors import InvalidInputError

_PIECE_BYTES = 256 << 10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_STRING_OR_NON_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)', re.DOTALL)


def check_depth(text: memoryview, max_depth: int) -> None:
    if len(text) <= _PIECE_BYTES:
        whole = bytes(text)
        if whole.count(b"[") + whole.count(b"{") <= max_depth:
            return
    depth, quotes, escaped = 0, 0, False
    for start in range(0, len(text), _PIECE_BYTES):
        piece = bytes(text[start + escaped : start + _PIECE_BYTES]).replace(b"\\\\", b"")
        escaped = piece.endswith(b"\\")
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        if not marks.size:
            continue
        quotes_so_far = quotes + np.cumsum(marks == ord('"'))
        depths = depth + np.cumsum(_DEPTH_CHANGE[marks] * (quotes_so_far % 2 == 0))
        if depths.max() > max_depth:
            raise InvalidInputError(
                f"The JSON is nested over {max_depth} deep; flatten it or raise --max-json-depth."
            )
        depth, quotes = int(depths[-1]), int(quotes_so_far[-1])


def object_text(text: bytes | bytearray) -> bytes:
    """The text of an optional JSON object, for which blank text means an empty one."""
    return _without_bom(text).strip() or b"{}"


def _without_bom(text: bytes | bytearray | memoryview) -> bytes:
    return bytes(text).removeprefix(codecs.BOM_UTF8)


def repair(text: memoryview) -> bytes:
    """Makes JSON of what common tools write: a byte order mark, and NaN and Infinity without quotes."""
    whole = _without_bom(text)
    if b"NaN" not in whole and b"Infinity" not in whole:
        return whole
    return _STRING_OR_NON_FINITE.sub(lambda match: b'"%b"' % match[1] if match[1] else match[0], whole)
