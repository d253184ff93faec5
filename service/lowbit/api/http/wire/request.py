"""Reads a request's envelope. Its tensors can be checked by name, type and shape before any is decoded."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from lowbit.api.http.wire.json_data import decode_data
from lowbit.api.http.wire.json_text import check_depth, repair
from lowbit.api.protocol.binary_data import decode_binary
from lowbit.api.protocol.inputs import check_size, decoded_bytes, dtype_of, refuse_extensions
from lowbit.errors import InvalidInputError
from lowbit.serving.errors import TooLargeError
from lowbit.serving.settings import RequestLimits

_MAX_FIELD_BYTES = 256 << 10
_NULL = msgspec.Raw(b"null")

Parameters = dict[str, Any]
_Field = TypeVar("_Field")


# Fields stay raw until their size is known: a few bytes of JSON can become a hundred bytes of objects.
class _RawInput(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: msgspec.Raw
    parameters: msgspec.Raw = _NULL
    data: msgspec.Raw = _NULL


class _RawEnvelope(msgspec.Struct, gc=False):
    inputs: list[_RawInput]
    id: Annotated[str, msgspec.Meta(max_length=1024)] | None = None
    parameters: msgspec.Raw = _NULL
    outputs: msgspec.Raw = _NULL


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: Parameters | None = None


_ENVELOPE = msgspec.json.Decoder(_RawEnvelope)
_SHAPE = msgspec.json.Decoder(tuple[Annotated[int, msgspec.Meta(ge=0)], ...])
_PARAMETERS: msgspec.json.Decoder[Parameters | None] = msgspec.json.Decoder(Parameters | None)
_OUTPUTS: msgspec.json.Decoder[list[_Output] | None] = msgspec.json.Decoder(list[_Output] | None)


class Input(msgspec.Struct, gc=False):
    dtype: np.dtype
    shape: tuple[int, ...]
    data: memoryview
    binary: bool

    @property
    def size_bytes(self) -> int:
        """The memory that it takes once decoded."""
        return decoded_bytes(self.dtype, self.shape)


@dataclass(slots=True)
class Envelope:
    id: str | None
    parameters: Parameters
    inputs: dict[str, Input]
    requested: dict[str, bool]
    """The outputs asked for, each with whether it is wanted in binary. Empty asks for all."""
    binary_by_default: bool
    text: memoryview
    """The JSON, for routes that refuse unknown fields."""

    def decode_tensors(self) -> dict[str, np.ndarray]:
        return {
            name: (decode_binary if found.binary else decode_data)(name, found.data, found.dtype, found.shape)
            for name, found in self.inputs.items()
        }

    def wants_binary(self, name: str) -> bool:
        return self.requested.get(name, self.binary_by_default)


def parse_envelope(body: bytes | bytearray, json_bytes: int, limits: RequestLimits) -> Envelope:
    """``body`` is ``json_bytes`` of JSON and then the binary tensors, in the JSON's order."""
    view = memoryview(body)
    raw = _parse_json(text := view[:json_bytes], limits)
    inputs: dict[str, Input] = {}
    rest = view[json_bytes:]
    for entry in raw.inputs:
        if entry.name in inputs:
            raise InvalidInputError(f"Input {entry.name!r} is given twice; send it once.")
        found = inputs[entry.name] = _read_input(entry, rest, limits)
        if found.binary:
            rest = rest[len(found.data) :]
    if rest:
        raise InvalidInputError(
            f"The body has {len(rest)} bytes left over after its inputs; check each binary_data_size."
        )

    parameters = _field(raw.parameters, _PARAMETERS, "parameters") or {}
    binary_by_default = _flag(parameters, "binary_data_output", False)
    requested = {}
    for output in (raw.outputs is not _NULL and _field(raw.outputs, _OUTPUTS, "outputs")) or ():
        refuse_extensions(output.name, output.parameters or {})
        requested[output.name] = _flag(output.parameters or {}, "binary_data", binary_by_default)
    return Envelope(raw.id, parameters, inputs, requested, binary_by_default, text)


def _parse_json(text: memoryview, limits: RequestLimits) -> _RawEnvelope:
    check_depth(text, limits.max_json_depth)
    try:
        try:
            return _ENVELOPE.decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return _ENVELOPE.decode(repair(text))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInputError(
            f"The body is not an inference request ({error}); send JSON such as"
            ' {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}.'
        ) from None


def _read_input(entry: _RawInput, binary: memoryview, limits: RequestLimits) -> Input:
    name = entry.name
    dtype = dtype_of(name, entry.datatype)
    shape = _field(entry.shape, _SHAPE, "shape")
    check_size(name, dtype, shape, limits)
    parameters = _field(entry.parameters, _PARAMETERS, "parameters") or {}
    size_bytes = parameters.pop("binary_data_size", None)
    if parameters:
        refuse_extensions(name, parameters)
    if (size_bytes is None) == (entry.data == _NULL):
        raise InvalidInputError(f"Input {name!r} needs either data or parameters.binary_data_size, not both.")
    if size_bytes is None:
        return Input(dtype, shape, memoryview(entry.data), False)
    if type(size_bytes) is not int or not 0 <= size_bytes <= len(binary):
        raise InvalidInputError(
            f"Input {name!r} has binary_data_size {size_bytes!r}, but {len(binary)} bytes are left;"
            " check it and the Inference-Header-Content-Length header."
        )
    return Input(dtype, shape, binary[:size_bytes], True)


def _field(raw: msgspec.Raw, decoder: msgspec.json.Decoder[_Field], name: str) -> _Field:
    if len(raw) > _MAX_FIELD_BYTES:
        raise TooLargeError(f"The field {name!r} is over {_MAX_FIELD_BYTES} bytes; put tensors in data.")
    try:
        return decoder.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInputError(f"The field {name!r} is wrong ({error}); see /docs for its form.") from None


def _flag(parameters: Parameters, name: str, default: bool) -> bool:
    value = parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidInputError(f"The parameter {name} must be true or false, not {value!r}.")
    return value
