"""The tensor envelope of the Open Inference Protocol, in JSON or with binary tensors. It does no I/O."""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowbit_client.codes import mark_codes
from lowbit_client.errors import InvalidInputError, ServerError
from lowbit_client.replies import Array, Tensors

JSON_LENGTH = "Inference-Header-Content-Length"
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")


def encode_json(value: object) -> bytes:
    """NumPy's scalars and arrays count as the numbers and lists that they stand for."""

    def plain(other: object) -> object:
        if isinstance(other, np.generic | np.ndarray):
            return other.tolist()
        raise TypeError(f"{other!r} has no JSON form")

    try:
        return json.dumps(value, default=plain, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"An option is wrong ({error}); pass numbers, text or lists.") from None


def encode_request(
    tensors: Mapping[str, Array], parameters: Mapping[str, object], binary: bool, **fields: object
) -> tuple[bytes, dict[str, str]]:
    """A body and its headers. Each array has one of ``DTYPES``; parameters that are None are left out."""
    inputs: list[dict[str, object]] = []
    raw: list[bytes | memoryview] = []
    for name, array in tensors.items():
        inputs.append({"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape})
        if binary:
            raw.append(_to_bytes(array))
            inputs[-1]["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            inputs[-1]["data"] = _to_list(array)
    given = {name: value for name, value in parameters.items() if value is not None}
    text = encode_json({"inputs": inputs, "parameters": given | {"binary_data_output": binary}, **fields})
    if not binary:
        return text, {"Content-Type": "application/json"}
    return b"".join([text, *raw]), {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}


def decode_reply(body: bytes, headers: Mapping[str, str]) -> Tensors:
    """The arrays own their memory, and so are aligned and writable."""
    try:
        json_bytes = int(headers.get(JSON_LENGTH, len(body)))
        reply, rest = json.loads(body[:json_bytes]), memoryview(body)[json_bytes:]
        arrays = {}
        for output in reply["outputs"]:
            dtype = DTYPES[output["datatype"]]
            if "data" in output:
                flat = np.array(output["data"], dtype)  # NumPy reads "NaN" and "Infinity" as floats
            else:
                size_bytes = output["parameters"]["binary_data_size"]
                if size_bytes > len(rest):
                    raise ValueError(f"{output['name']} is cut short")
                flat, rest = _from_bytes(rest[:size_bytes], dtype), rest[size_bytes:]
            arrays[output["name"]] = flat.reshape(output["shape"])
        parameters = reply.get("parameters") or {}
        return Tensors(mark_codes(arrays, parameters), parameters, reply.get("model_version"))
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise ServerError(
            f"The reply does not hold tensors ({error!r}); check the URL and any proxy."
        ) from error


def _to_bytes(array: Array) -> bytes | memoryview:
    if not array.dtype.hasobject:
        return array.ravel().view(np.uint8).data
    return b"".join(_LENGTH.pack(len(element)) + element for element in map(str.encode, array.flat))


def _from_bytes(data: memoryview, dtype: np.dtype[Any]) -> Array:
    if not dtype.hasobject:
        return np.frombuffer(data, dtype).copy()
    strings = []
    while data:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        strings.append(str(data[_LENGTH.size : end], "utf-8"))
        data = data[end:]
    return np.array(strings, object)


def _to_list(array: Array) -> list[object]:
    values: list[Any] = array.ravel().tolist()
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        return [value if math.isfinite(value) else json.dumps(value) for value in values]  # "NaN" and so on
    return values
