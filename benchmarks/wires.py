"""The form in which each server takes tensors or texts, and answers with a tensor."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from benchmarks.datasets import Feeds

_DATATYPES = {"float32": "FP32", "int64": "INT64"}
_JSON_LENGTH = "inference-header-content-length"


@dataclass(frozen=True)
class Wire:
    path: str
    encode: Callable[[Feeds], tuple[bytes, dict[str, str]]]
    decode: Callable[[bytes, dict[str, str]], np.ndarray]


def _entry(name: str, x: np.ndarray) -> dict[str, object]:
    return {"name": name, "datatype": _DATATYPES[x.dtype.name], "shape": x.shape}


def _encode_binary(feeds: Feeds) -> tuple[bytes, dict[str, str]]:
    inputs = [_entry(name, x) | {"parameters": {"binary_data_size": x.nbytes}} for name, x in feeds.items()]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    headers = {_JSON_LENGTH: str(len(text)), "content-type": "application/octet-stream"}
    return text + b"".join(x.tobytes() for x in feeds.values()), headers


def _decode_binary(body: bytes, headers: dict[str, str]) -> np.ndarray:
    length = int(headers[_JSON_LENGTH])
    return np.frombuffer(body[length:], np.float32).reshape(json.loads(body[:length])["outputs"][0]["shape"])


def _encode_json(feeds: Feeds) -> tuple[bytes, dict[str, str]]:
    inputs = [_entry(name, x) | {"data": x.ravel().tolist()} for name, x in feeds.items()]
    return json.dumps({"inputs": inputs}).encode(), {"content-type": "application/json"}


def _decode_json(body: bytes, headers: dict[str, str]) -> np.ndarray:
    output = json.loads(body)["outputs"][0]
    return np.array(output["data"], np.float32).reshape(output["shape"])


def _encode_msgpack(feeds: Feeds) -> tuple[bytes, dict[str, str]]:
    return msgspec.msgpack.encode(
        {name: (x.dtype.name, x.shape, x.tobytes()) for name, x in feeds.items()}
    ), {}


def _decode_msgpack(body: bytes, headers: dict[str, str]) -> np.ndarray:
    shape, data = msgspec.msgpack.decode(body)
    return np.frombuffer(data, np.float32).reshape(shape)


def _encode_texts(feeds: Feeds) -> tuple[bytes, dict[str, str]]:
    body = {"model": "model", "input": feeds["input"].tolist(), "encoding_format": "base64"}
    return json.dumps(body).encode(), {"content-type": "application/json"}


def _decode_embeddings(body: bytes, headers: dict[str, str]) -> np.ndarray:
    return np.stack(
        [np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in json.loads(body)["data"]]
    )


EMBEDDINGS = Wire("/v1/embeddings", _encode_texts, _decode_embeddings)
"""As the `openai` client asks for them. The one feed, "input", is an array of texts."""
BINARY = Wire("/v2/models/model/infer", _encode_binary, _decode_binary)
JSON = Wire("/v2/models/model/infer", _encode_json, _decode_json)
MSGPACK = Wire("/inference", _encode_msgpack, _decode_msgpack)
