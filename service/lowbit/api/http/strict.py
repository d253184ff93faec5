"""Checks for the routes that change something, which refuse whatever they do not understand.

Ignoring a misplaced ``version`` would change another version than the one meant.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from lowbit.api.http.exchange import Exchange
from lowbit.api.http.wire.json_text import object_text, repair
from lowbit.api.http.wire.request import Envelope
from lowbit.api.protocol.repository import VERSION_BODY
from lowbit.errors import InvalidInputError
from lowbit.serving.errors import TooLargeError
from lowbit.serving.models.served_model import ServedModel

_SMALL_BYTES = 64 << 10
_NULL = msgspec.Raw(b"null")
_ALWAYS_KNOWN = ("binary_data_output", "priority", "timeout")  # stock clients add these


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _InputParameters(_Strict):
    binary_data_size: Any = None


class _OutputParameters(_Strict):
    binary_data: Any = None


class _Input(_Strict):
    name: str
    datatype: str
    shape: msgspec.Raw
    data: msgspec.Raw = _NULL
    parameters: _InputParameters | None = None


class _Output(_Strict):
    name: str
    parameters: _OutputParameters | None = None


class _Envelope(_Strict):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: msgspec.Raw = _NULL
    model_name: str | None = None
    model_version: str | int | None = None


def check_query(given: Sequence[tuple[str, str]], known: Collection[str], path: str) -> None:
    names = [name for name, _ in given]
    for name in names:
        if name not in known:
            if path.endswith(("/load", "/unload")):
                advice = f"name a version in the body, as {VERSION_BODY}"
            elif known:
                advice = f"it takes {' and '.join(known)}"
            else:
                advice = "it takes none, and a version goes in the path, as /versions/N"
            raise InvalidInputError(f"This route has no query parameter {name!r}; {advice}.")
        if names.count(name) > 1:
            raise InvalidInputError(f"The query parameter {name} is given twice; send it once.")


async def read_small_body(exchange: Exchange) -> bytes:
    """A JSON object's text, or ``{}`` for none. FastAPI needs a Content-Type, which clients omit."""
    body = bytearray()
    async for piece in exchange.stream_body():
        body += piece
        if len(body) > _SMALL_BYTES:
            raise TooLargeError("The body is too long for this route; upload a bundle with PUT instead.")
    return object_text(body)


async def check_envelope(envelope: Envelope, model: ServedModel, parameters: Sequence[str] = ()) -> None:
    """Refuses unknown fields in a body with tensors. ``parameters`` are those that the route takes."""
    known = (*parameters, *_ALWAYS_KNOWN)
    for name in envelope.parameters.keys() - known:
        raise InvalidInputError(f"This route has no parameter {name!r}; it takes {', '.join(known)}.")
    text = envelope.text
    fields = await asyncio.to_thread(_decode, text) if len(text) > _SMALL_BYTES else _decode(text)
    if fields.model_name not in (None, model.name) or str(fields.model_version or model.version) != str(
        model.version
    ):
        raise InvalidInputError(
            f"The path leads to {model.label}, and the body names another; name it in the path alone, as"
            " /v2/models/NAME/versions/N."
        )


def _decode(text: memoryview) -> _Envelope:
    try:
        return msgspec.json.decode(repair(text), type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInputError(
            f"The body has a field that this route does not take ({error}); put tensors in inputs, options in"
            " the outermost parameters, and a version in the path, as /versions/N."
        ) from None
