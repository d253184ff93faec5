"""Prepares a bundle's graph for ONNX Runtime: checks its external data, and decodes weights if needed."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from lowbit.errors import ModelError
from lowbit.formats.base import Matrix
from lowbit.formats.registry import find_format
from lowbit.kernels.library import DOMAIN

ALIGNMENT_BYTES = 64
"""Each tensor in the weights file starts at a multiple of this."""
NO_OPTIMIZER = "lowbit.no_optimizer"
"""A graph with this key in its metadata is run as it is written."""
_COUNT = re.compile(r"[0-9]{1,18}")
_BITS = {
    code: int(narrow[1])
    if (narrow := re.search(r"(?:INT|FLOAT)([246])(?:E|$)", name))
    else 8 * onnx.helper.tensor_dtype_to_np_dtype(code).itemsize
    for name, code in onnx.TensorProto.DataType.items()
    if name not in ("UNDEFINED", "STRING")
}


def check_external_data(model: onnx.ModelProto, files: Mapping[str, np.ndarray]) -> None:
    """Refuses a graph that refers to a file or to bytes outside ``files``, since bundles are untrusted."""
    names = set()
    for tensor in model.graph.initializer:
        if tensor.name in names:
            raise ModelError(f"Tensor {tensor.name!r} is stored twice.")
        names.add(tensor.name)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor_bytes(tensor, files)
    nested = [*_nested_tensors(model.graph)]
    for function in model.functions:
        for attribute in (*function.attribute_proto, *(a for node in function.node for a in node.attribute)):
            nested += _attribute_tensors(attribute)
    for tensor in nested:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ModelError(f"Tensor {tensor.name!r} refers to data outside the model.")


def tensor_bytes(tensor: onnx.TensorProto, files: Mapping[str, np.ndarray]) -> np.ndarray:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return np.frombuffer(tensor.raw_data, np.uint8)
    place = {entry.key: entry.value for entry in tensor.external_data}
    data = files.get(place.get("location", ""))
    offset, length = place.get("offset", ""), place.get("length", "")
    if (
        data is None
        or len(tensor.external_data) != 3
        or not (_COUNT.fullmatch(offset) and _COUNT.fullmatch(length))
        or int(offset) + int(length) > data.size
        or int(offset) % ALIGNMENT_BYTES
        or int(length) != _size_bytes(tensor)
    ):
        raise ModelError(f"Tensor {tensor.name!r} refers to data outside the model.")
    return data[int(offset) : int(offset) + int(length)]


def _size_bytes(tensor: onnx.TensorProto) -> int | None:
    if min(tensor.dims, default=0) < 0 or tensor.data_type not in _BITS:
        return None
    return -(-math.prod(tensor.dims) * _BITS[tensor.data_type] // 8)


def place_tensor(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def node_matrix(node: onnx.NodeProto, data: np.ndarray) -> Matrix:
    """The compressed matrix that one of our nodes reads from ``data``."""
    fields = {attribute.name: attribute for attribute in node.attribute}
    columns, depth, group_size = (fields[name].i for name in ("columns", "depth", "group_size"))
    format = find_format(fields["format"].s.decode(), group_size)
    if data.size != format.packed_bytes(columns, depth):
        raise ValueError("its size does not match its shape")
    return format.unpack(data, columns, depth)


def decode_at_load(model: onnx.ModelProto, files: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Replaces each Decode of a constant by its result, and returns the new tensors' bytes by location."""
    graph, decoded = model.graph, dict[str, np.ndarray]()
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        is_decode = (node.domain, node.op_type) == (DOMAIN, "Decode")
        if not (is_decode and node.input and node.input[0] in constants):
            continue
        try:
            values = node_matrix(node, tensor_bytes(constants[node.input[0]], files)).values()
            tensor = graph.initializer.add(
                name=node.output[0], data_type=onnx.TensorProto.FLOAT, dims=values.shape
            )
        except (ArithmeticError, LookupError, ValueError) as error:
            raise ModelError(f"Weight {node.input[0]!r} cannot be decoded: {error}.") from error
        place_tensor(tensor, f"decoded{index}", 0, values.nbytes)
        decoded[f"decoded{index}"] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        del graph.node[index]
    return decoded


def _nested_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Every tensor in a graph and its subgraphs, except the graph's own dense initializers."""
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        for attribute in node.attribute:
            yield from _attribute_tensors(attribute)


def _attribute_tensors(attribute: onnx.AttributeProto) -> Iterator[onnx.TensorProto]:
    yield from (attribute.t, *attribute.tensors)
    for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
        yield from (sparse.values, sparse.indices)
    for graph in (attribute.g, *attribute.graphs):
        yield from (*graph.initializer, *_nested_tensors(graph))
