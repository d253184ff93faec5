"""Writes a reply's envelope."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson

from lowbit.api.http.wire.json_data import DeferredText, encode_data
from lowbit.api.protocol.binary_data import encode_binary
from lowbit.serving.datatypes import DATATYPES

Parts = list[bytes | memoryview | DeferredText]


def encode_response(
    fields: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray],
    wants_binary: Callable[[str], bool],
    defer: bool = False,
) -> tuple[Parts, Parts]:
    """Returns the pieces of the JSON, which has ``fields`` and ``outputs``, and the binary tensors."""
    text: Parts = [orjson.dumps({**fields, "outputs": []})[:-2]]
    binary: Parts = []
    separator = b""
    for name, array in tensors.items():
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if wants_binary(name):
            binary.append(encode_binary(array))
            entry["parameters"] = {"binary_data_size": len(binary[-1])}
            text.append(separator + orjson.dumps(entry))
        else:
            text += (separator + orjson.dumps(entry)[:-1], b',"data":', *encode_data(array, defer), b"}")
        separator = b","
    text.append(b"]}")
    return text, binary
