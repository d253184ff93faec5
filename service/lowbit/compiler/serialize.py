"""Separates a graph from its weights, which protobuf would copy and cannot hold past 2 GB."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from lowbit.bundle.manifest import WEIGHTS_MEMBER
from lowbit.compiler.noise import with_fixed_draws
from lowbit.runtime.batching import Tensors
from lowbit.runtime.engine import Engine
from lowbit.runtime.graph import ALIGNMENT_BYTES, place_tensor, tensor_bytes
from lowbit.runtime.quota import cpu_quota

_LARGEST_INLINE_BYTES = 1024  # Shape inference reads small tensors, and only inline ones.
_MOST_THREADS = 8

Run = Callable[[Tensors], Tensors]


def split_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The graph, and a view of each large initializer's bytes under its external-data location."""
    held: dict[ir.Value, ir.TensorProtocol] = {}
    files = {}
    try:
        for value in model.graph.initializers.values():
            tensor = value.const_value
            if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.nbytes <= _LARGEST_INLINE_BYTES:
                continue
            location = f"tensor{len(held)}"
            files[location], held[value] = _bytes_of(tensor), tensor
            shape, name = ir.Shape(tensor.shape.numpy()), value.name or ""
            value.const_value = ir.ExternalTensor(
                location, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
        return ir.to_proto(model), files
    finally:
        for value, tensor in held.items():
            value.const_value = tensor


def load(model: ir.Model, variables: Tensors) -> Run:
    """Makes a model runnable without copying its weights. Feeds are cast to the types of its inputs.

    Random operators draw the same numbers in every run.
    """
    engine = Engine(*split_weights(with_fixed_draws(model)), min(cpu_quota(), _MOST_THREADS), repack=False)
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
    return lambda feeds: engine.run({k: x.astype(types[k], copy=False) for k, x in feeds.items()} | variables)


def join_weights(
    proto: onnx.ModelProto, files: Mapping[str, np.ndarray], location: str = WEIGHTS_MEMBER
) -> list[memoryview]:
    """Points every external tensor into one file, and returns that file's pieces."""
    pieces, offset = [], 0
    for tensor in proto.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = tensor_bytes(tensor, files)
            place_tensor(tensor, location, offset, data.size)
            padding = bytes(-data.size % ALIGNMENT_BYTES)
            pieces += [data.data, memoryview(padding)]
            offset += data.size + len(padding)
    return pieces


def tensor_over(data: np.ndarray, like: ir.TensorProtocol) -> ir.TensorProtocol:
    """A view of raw bytes, with the name, type and shape of ``like``."""
    if like.dtype.bitwidth < 8:
        return ir.PackedTensor(data, like.dtype, shape=like.shape.numpy(), name=like.name)
    array = np.require(data.view(like.dtype.numpy()), requirements="A").reshape(like.shape.numpy())
    return ir.Tensor(array, like.dtype, name=like.name)


def _bytes_of(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
