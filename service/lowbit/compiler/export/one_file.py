"""Serializes a model with its weights inside, without the several copies that protobuf would make."""

from collections.abc import Mapping

import numpy as np
import onnx

from lowbit.runtime.graph import tensor_bytes

Pieces = list[bytes | memoryview]
_LENGTH_DELIMITED = 2


def inline_weights(proto: onnx.ModelProto, files: Mapping[str, np.ndarray]) -> Pieces:
    """The file's pieces. A message's fields may come in any order, so the large ones are written last."""
    tensors: Pieces = []
    for tensor in proto.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            header = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            data = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [tensor_bytes(tensor, files).data])
            whole = [header.SerializeToString(), *data]
        else:
            whole = [tensor.SerializeToString()]
        tensors += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, whole)
    rest = onnx.ModelProto()
    rest.CopyFrom(proto)
    rest.graph.ClearField("initializer")
    graph = _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, [rest.graph.SerializeToString(), *tensors])
    rest.ClearField("graph")
    return [rest.SerializeToString(), *graph]


def _field(number: int, content: Pieces) -> Pieces:
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, content))), *content]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
