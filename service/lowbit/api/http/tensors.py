"""Tensor envelopes in and out of HTTP, for every route that carries them. Large ones go to a thread."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from lowbit.api.http.exchange import Exchange
from lowbit.api.http.reply import JSON_TYPE, Reply
from lowbit.api.http.wire.answer import encode_answer
from lowbit.api.http.wire.envelope import Envelope, parse_envelope
from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import Tensors
from lowbit.serving.settings import Settings

_JSON_LENGTH = b"inference-header-content-length"
_BINARY_TYPE = (b"content-type", b"application/octet-stream")
# About a millisecond of work each.
_INLINE_TEXT_BYTES = 128 << 10
_INLINE_VALUES = 32 << 10


async def read_envelope(
    exchange: Exchange,
    settings: Settings,
    charge: Callable[[int], None] | None = None,
    limit: tuple[int, str] | None = None,
) -> Envelope:
    """Content-Type is ignored: stock clients send none, or a wrong one."""
    json_bytes = exchange.size_header(_JSON_LENGTH)
    body = await exchange.read_body(charge, limit)
    if json_bytes is None:
        json_bytes = len(body)
    elif not 0 < json_bytes <= len(body):
        raise InvalidInputError(
            f"Inference-Header-Content-Length is {json_bytes} in a body of {len(body)} bytes; set it to the"
            " length of the JSON, before any compression."
        )
    if json_bytes > _INLINE_TEXT_BYTES:
        return await asyncio.to_thread(parse_envelope, body, json_bytes, settings)
    return parse_envelope(body, json_bytes, settings)


async def decode_tensors(envelope: Envelope, charge: Callable[[int], None] | None = None) -> Tensors:
    """``charge`` hears of the memory that is needed beside the body's."""
    parsed = [found for found in envelope.inputs.values() if not found.binary or found.dtype.hasobject]
    if not parsed:
        return envelope.decode_tensors()
    if charge is not None:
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
        text, binary = await asyncio.to_thread(encode_answer, fields, tensors, wants_binary)
    else:
        text, binary = encode_answer(fields, tensors, wants_binary)
    if not binary:
        return Reply(text, [JSON_TYPE])
    return Reply(text + binary, [_BINARY_TYPE, (_JSON_LENGTH, b"%d" % sum(map(len, text)))])
