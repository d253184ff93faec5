"""Reads the source model, with its large tensors as arrays and its external data mapped in place."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.shape_inference import InferenceError

from lowbit.bundle.files import user_path
from lowbit.compiler.frontend import hub
from lowbit.compiler.frontend.interface import check_tensors_only
from lowbit.compiler.serialize import tensor_over
from lowbit.errors import InvalidInputError, LowbitError, ModelError
from lowbit.tasks.model import Task

SourceLike = str | os.PathLike[str] | onnx.ModelProto

_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, such as a bundle or a PyTorch checkpoint; pass an .onnx file",
    b"\x1f\x8b": "is compressed; unpack it with gunzip",
    **dict.fromkeys((b"<!", b"<html"), "is a web page; download the file itself"),
}


@dataclass(frozen=True)
class Source:
    model: ir.Model
    size_bytes: int
    paths: tuple[Path, ...]
    """The files that it was read from."""
    task: Task | None = None


def load_source(source: SourceLike) -> Source:
    if isinstance(source, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(source)
        return _convert(copy, None, _no_folder)
    if not isinstance(source, str | os.PathLike):
        raise InvalidInputError(f"source is a {type(source).__name__}; pass a path or an onnx.ModelProto.")
    if (address := str(source)).startswith(hub.SCHEME):
        path = hub.download(address)
        return _convert(_parse(path), path, lambda location: hub.download(address, location))
    if address.startswith(("http://", "https://")):
        raise ModelError(
            "The source is a web address; download the file, or write hf://OWNER/REPO or"
            " hf://OWNER/REPO/PATH.onnx."
        )
    path = user_path(source)
    return _convert(_parse(path), path, lambda location: _beside(path, location))


def _no_folder(location: str) -> Path:
    raise ModelError(f"The model's weights are in {location!r}; pass the model's path, or load them into it.")


def _beside(model_path: Path, location: str) -> Path:
    """A model reached by a symlink may have its data beside the link or beside its target."""
    near = model_path.parent / location
    return near if near.exists() else model_path.resolve().parent / location


def _parse(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(
            f"Cannot read the model {path}: {error.strerror}; pass an .onnx file, a model's folder or"
            " hf://OWNER/REPO."
        ) from error
    for start, explanation in _LOOKALIKES.items():
        if data.startswith(start):
            raise ModelError(f"{path.name} {explanation}.")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(
            f"{path.name} is not an ONNX model in binary form, or is cut short; export it again."
        ) from error


def _convert(proto: onnx.ModelProto, path: Path | None, locate: Callable[[str], Path]) -> Source:
    if not proto.graph.output:
        raise ModelError(f"{path.name if path else 'The model'} has no graph with outputs; export it again.")
    if proto.graph.sparse_initializer:
        raise ModelError("The model has sparse initializers, which lowbit does not read; store them dense.")
    check_tensors_only(proto.graph)
    _forget_maps(proto.graph)
    files: dict[str, np.memmap] = {}
    tensor_bytes = 0

    def resolve(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        nonlocal tensor_bytes
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        tensor_bytes += tensor.nbytes
        if isinstance(tensor, ir.ExternalTensor):
            return _mapped(tensor, files, locate)
        # Reading a protobuf field copies it each time, and keeps the whole file in memory.
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)

    with as_model_error():
        model = ir.from_proto(proto)
        function_bodies = [g for f in model.functions.values() for g in (f.graph, *f.subgraphs())]
        for graph in [*model.graphs(), *function_bodies]:
            for value in graph.initializers.values():
                value.const_value = value.const_value and resolve(value.const_value)
            for node in graph:
                for attribute in list(node.attributes.values()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        node.attributes.add(ir.AttrTensor(attribute.name, resolve(attribute.as_tensor())))
    if path is None:
        node_bytes = sum(node.ByteSize() for node in proto.graph.node if node.op_type != "Constant")
        return Source(model, tensor_bytes + node_bytes, ())
    paths = (path, *(Path(str(data.filename)) for data in files.values()))
    return Source(model, sum(each.stat().st_size for each in paths), paths)


@contextmanager
def as_model_error() -> Iterator[None]:
    """Reports whatever the ONNX libraries raise as a fault in the model."""
    try:
        yield
    except LowbitError:
        raise
    except (AssertionError, InferenceError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:  # The outer errors quote whole messages, weights and all.
            cause = cause.__cause__
        raise ModelError(f"The model is not valid ONNX ({cause}); export it again.") from error


def _forget_maps(graph: onnx.GraphProto) -> None:
    """Drops the map types of inner values, which onnx-ir cannot read. ONNX Runtime infers them again."""
    for value in graph.value_info:
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.ClearField("type")


def _mapped(
    tensor: ir.ExternalTensor, files: dict[str, np.memmap], locate: Callable[[str], Path]
) -> ir.TensorProtocol:
    location = str(tensor.location).replace("\\", "/")
    if location.startswith("/") or ".." in PurePosixPath(location).parts:
        raise ModelError(f"Tensor {tensor.name!r} points outside the model's folder, to {location!r}.")
    if location not in files:
        try:
            files[location] = np.memmap(locate(location), np.uint8, "r")
        except ModelError:
            raise
        except (OSError, ValueError) as error:
            raise ModelError(
                f"Cannot read the weights in {location!r}; put that file beside the model."
            ) from error
    start = tensor.offset or 0
    data = np.asarray(files[location])[start : start + tensor.nbytes]
    if start < 0 or data.size != tensor.nbytes:
        raise ModelError(f"{location!r} ends before tensor {tensor.name!r} does; copy it again.")
    return tensor_over(data, tensor)
