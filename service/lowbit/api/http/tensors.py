"""Reading and writing HTTP bodies that hold tensors. Large ones are converted in a thread."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from lowbit.api.http.exchange import Exchange
from lowbit.api.http.reply import JSON_TYPE, Reply
from lowbit.api.http.wire.raw_request import parse_raw
from lowbit.api.http.wire.request import Envelope, parse_envelope
from lowbit.api.http.wire.response import encode_response
from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import Tensors
from lowbit.runtime.quota import memory_quota
from lowbit.serving.models.served_model import ServedModel

_JSON_LENGTH = b"inference-header-content-length"
_BINARY_TYPE = (b"content-type", b"application/octet-stream")
# About a millisecond of work each.
_INLINE_TEXT_BYTES = 128 << 10
_INLINE_VALUES = 32 << 10
_MOST_KEPT_VALUES = memory_quota().total_bytes // 1024  # as text, they take about a hundredth of memory


async def read_envelope(
    exchange: Exchange, charge: Callable[[int], None] = lambda _: None, model: ServedModel | None = None
) -> Envelope:
    """Parses a request, charging its bytes. Content-Type is ignored: clients send none, or a wrong one.

    A request for a ``model`` may also be a raw tensor.
    """
    json_bytes = exchange.size_header(_JSON_LENGTH)
    body: bytes | bytearray = b""
    async for piece in exchange.stream_body():
        charge(len(piece))
        if body and isinstance(body, bytes):  # a body in one piece is never copied
            body = bytearray(body)
        body += piece
    if json_bytes is None:
        json_bytes = len(body)
    elif json_bytes == 0 and model is not None:
        return parse_raw(model.manifest.inputs, model.batching is not None, body, exchange.limits)
    elif not 0 < json_bytes <= len(body):
        raise InvalidInputError(
            f"Inference-Header-Content-Length is {json_bytes} in a body of {len(body)} bytes; set it to the"
            " length of the JSON, before any compression."
        )
    if json_bytes > _INLINE_TEXT_BYTES:
        return await asyncio.to_thread(parse_envelope, body, json_bytes, exchange.limits)
    return parse_envelope(body, json_bytes, exchange.limits)


async def decode_tensors(envelope: Envelope, charge: Callable[[int], None] = lambda _: None) -> Tensors:
    """Decodes the inputs, first calling ``charge`` with the bytes that this needs beyond the body."""
    parsed = [found for found in envelope.inputs.values() if not found.binary or found.dtype.hasobject]
    if parsed:
        charge(sum(found.size_bytes for found in parsed))
        if sum(len(found.data) for found in parsed) > _INLINE_TEXT_BYTES:
            return await asyncio.to_thread(envelope.decode_tensors)
    return envelope.decode_tensors()


async def tensor_reply(
    fields: Mapping[str, Any], tensors: Tensors, wants_binary: Callable[[str], bool]
) -> Reply:
    values_to_write = 0
    for name, array in tensors.items():
        if array.dtype.hasobject or not wants_binary(name):
            values_to_write += array.size
    if values_to_write > _INLINE_VALUES:
        defer = values_to_write > _MOST_KEPT_VALUES
        text, binary = await asyncio.to_thread(encode_response, fields, tensors, wants_binary, defer)
    else:
        text, binary = encode_response(fields, tensors, wants_binary)
    if not binary:
        return Reply(text, [JSON_TYPE])
    return Reply(text + binary, [_BINARY_TYPE, (_JSON_LENGTH, b"%d" % sum(map(len, text)))])
