"""Tensors in gRPC messages. Requests may have raw bytes or typed fields; replies always have raw bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import EncodeError

from lowbit.api.grpc.messages import INFERENCE, Message, read_parameters, response_class
from lowbit.api.protocol.binary_data import decode_binary, decode_string, encode_binary
from lowbit.api.protocol.inputs import check_size, decoded_bytes, dtype_of, refuse_extensions
from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import Tensors
from lowbit.serving.datatypes import DATATYPES
from lowbit.serving.errors import TooLargeError
from lowbit.serving.settings import RequestLimits

_RESPONSE = response_class(INFERENCE.methods_by_name["ModelInfer"])
_MAX_ENTRIES = 16 << 10
_MAX_ID_CHARACTERS = 1024
_VALUES_AT_ONCE = 16 << 10  # so that a thread that converts them lets the event loop run
_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


@dataclass(slots=True)
class Input:
    dtype: np.dtype
    shape: tuple[int, ...]
    contents: Message | None
    """Its typed fields, or None if it comes as raw bytes."""

    @property
    def parsed_bytes(self) -> int:
        """The memory that decoding takes, beyond that of the message."""
        return (
            decoded_bytes(self.dtype, self.shape) if self.contents is not None or self.dtype.hasobject else 0
        )


def read_header(
    request: Message, limits: RequestLimits
) -> tuple[dict[str, Input], dict[str, None], dict[str, object]]:
    """A request's inputs, requested outputs and parameters, with no tensor decoded yet."""
    if len(request.id) > _MAX_ID_CHARACTERS:
        raise InvalidInputError(f"The request's id is over {_MAX_ID_CHARACTERS} characters; shorten it.")
    inputs: dict[str, Input] = {}
    any_raw = len(request.raw_input_contents) > 0
    for entry in _bounded(request.inputs, "inputs"):
        name = entry.name
        if name in inputs:
            raise InvalidInputError(f"Input {name!r} is given twice; send it once.")
        dtype, shape = dtype_of(name, entry.datatype), tuple(_bounded(entry.shape, "shape"))
        if min(shape, default=0) < 0:
            raise InvalidInputError(f"Input {name!r} has shape {list(shape)}; give each size, not -1.")
        check_size(name, dtype, shape, limits)
        _check_parameters(entry)
        raw = any_raw and not (entry.HasField("contents") and entry.contents.ListFields())
        inputs[name] = Input(dtype, shape, None if raw else entry.contents)
    expected = sum(found.contents is None for found in inputs.values())
    if len(request.raw_input_contents) != expected:
        raise InvalidInputError(
            f"raw_input_contents has {len(request.raw_input_contents)} entries, and {expected} inputs have no"
            " contents; send each input either in its contents or in raw_input_contents."
        )
    outputs: dict[str, None] = {}
    for entry in _bounded(request.outputs, "outputs"):
        _check_parameters(entry)
        outputs[entry.name] = None
    return inputs, outputs, read_parameters(_bounded(request.parameters, "parameters"))


def decode_inputs(request: Message, inputs: Mapping[str, Input]) -> Tensors:
    raw = iter(request.raw_input_contents)
    return {
        name: decode_binary(name, memoryview(next(raw)), found.dtype, found.shape)
        if found.contents is None
        else _decode_contents(name, found.contents, found.dtype, found.shape)
        for name, found in inputs.items()
    }


def encode_response(
    model_name: str, model_version: int, request_id: str, outputs: Tensors, parameters: dict[str, str]
) -> bytes:
    response = _RESPONSE(model_name=model_name, model_version=str(model_version), id=request_id)
    for name, text in parameters.items():
        response.parameters[name].string_param = text
    for name, array in outputs.items():
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        response.raw_output_contents.append(bytes(encode_binary(array)))
    try:
        serialized: bytes = response.SerializeToString()
    except EncodeError:
        raise TooLargeError("The reply is over gRPC's limit of 2 GiB; ask for less, or use HTTP.") from None
    return serialized


def _decode_contents(name: str, contents: Message, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    datatype, count = DATATYPES[dtype], math.prod(shape)
    field = _FIELDS.get(datatype)
    values = getattr(contents, field) if field else ()
    if len(values) != count or any(given.name != field for given, _ in contents.ListFields()):
        found = " and ".join(f"{len(each)} in {given.name}" for given, each in contents.ListFields())
        wanted = f"{count} values in {field}" if field else "raw_input_contents"
        raise InvalidInputError(
            f"Input {name!r} is {datatype} of shape {list(shape)}, which needs {wanted}, but it has"
            f" {found or 'no values'}."
        )
    if dtype.hasobject:
        strings = [decode_string(name, index, value) for index, value in enumerate(values)]
        return np.array(strings, object).reshape(shape)
    array = np.empty(count, dtype)
    try:
        for start in range(0, count, _VALUES_AT_ONCE):
            array[start : start + _VALUES_AT_ONCE] = values[start : start + _VALUES_AT_ONCE]
    except OverflowError as error:
        raise InvalidInputError(
            f"Input {name!r} has a value that {datatype} cannot hold ({error})."
        ) from None
    return array.reshape(shape)


def _check_parameters(tensor: Message) -> None:
    if tensor.parameters:
        refuse_extensions(tensor.name, read_parameters(_bounded(tensor.parameters, "parameters")))


def _bounded(entries: Message, field: str) -> Message:
    if len(entries) > _MAX_ENTRIES:
        raise TooLargeError(f"The field {field!r} has over {_MAX_ENTRIES} entries; send fewer.")
    return entries
