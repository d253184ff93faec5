"""A bundle's graph, running on its mapped weights."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from lowbit.bundle.manifest import GRAPH_MEMBER, WEIGHTS_MEMBER, Manifest, TensorSpec
from lowbit.bundle.reader import Bundle
from lowbit.bundle.variables import as_feed
from lowbit.errors import BundleError, InferenceError, ModelError
from lowbit.runtime.batch_proof import reason_not_to_batch
from lowbit.runtime.batching import LENGTHS, PackedBatching
from lowbit.runtime.engine import Engine, OutOfMemoryError
from lowbit.runtime.packed_graph import NOT_PACKED, pack_graph
from lowbit.runtime.size_limit import SizeLimits

_MOST_REPACKED_VALUES = 1 << 28  # Past 1 GiB of fp32 weights, a faster copy in each worker costs too much.


def read_graph(bundle: Bundle) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The graph, and the bytes that its external data refers to."""
    try:
        model = onnx.ModelProto.FromString(bytes(bundle.member(GRAPH_MEMBER)))
    except DecodeError as error:
        raise BundleError(f"{bundle.path.name} has a damaged graph; compile it again.") from error
    if not _has_interface(model.graph, bundle.manifest):
        raise BundleError(
            f"{bundle.path.name} has a damaged graph, whose inputs or outputs are not the stated ones;"
            " compile it again."
        )
    return model, {WEIGHTS_MEMBER: np.frombuffer(bundle.member(WEIGHTS_MEMBER), np.uint8)}


def reason_to_distrust_batching(bundle: Bundle) -> str | None:
    """Why a bundle that claims to be batchable is not. An older compiler only tested that, and could err."""
    manifest = bundle.manifest
    return reason_not_to_batch(read_graph(bundle)[0], manifest.inputs) if manifest.batchable else None


def _has_interface(graph: onnx.GraphProto, manifest: Manifest) -> bool:
    def found(values: Iterable[onnx.ValueInfoProto]) -> dict[str, int]:
        return {value.name: value.type.tensor_type.elem_type for value in values}

    def stated(specs: Iterable[TensorSpec]) -> dict[str, int]:
        return {spec.name: onnx.helper.np_dtype_to_tensor_dtype(spec.numpy_dtype) for spec in specs}

    inputs = found(graph.input)
    has_variables = all(inputs.pop(spec.name, None) for spec in manifest.variables)
    has_inputs = has_variables and inputs == stated(manifest.inputs)
    return has_inputs and found(graph.output) == stated(manifest.outputs)


class Session:
    """A loaded bundle. The caller must check the feeds against the manifest."""

    def __init__(self, bundle: Bundle, threads: int = 1) -> None:
        model, files = read_graph(bundle)
        floats = (tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT)
        repack = sum(math.prod(tensor.dims) for tensor in floats) <= _MOST_REPACKED_VALUES
        names = [spec.name for spec in bundle.manifest.inputs]
        is_packed = PackedBatching.supports(bundle.manifest) and pack_graph(model, names)
        try:
            self._engine = Engine(model, files, threads, repack=repack)
        except ModelError as error:
            raise BundleError(f"{bundle.path.name} will not load. {error}") from error
        self._size_limits = SizeLimits(bundle.manifest.inputs, bundle.manifest.batchable)
        self._compiled_values = {
            spec.name: as_feed(spec, bundle.member(spec.member)) for spec in bundle.manifest.variables
        }
        if is_packed:
            self._compiled_values[LENGTHS] = NOT_PACKED

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        variables: Mapping[str, np.ndarray] | None = None,
    ) -> dict[str, np.ndarray]:
        """``variables`` holds values from ``as_feed``; those left out take their compiled values."""
        values = self._compiled_values
        if values:
            values = {**values, **(variables or {})}
            feeds = {**values, **feeds}
        try:
            return self._engine.run(feeds, outputs)
        except OutOfMemoryError:
            raise
        except InferenceError as error:
            if len(feeds.get(LENGTHS, ())):
                raise  # Each sequence runs alone next, and gets its own explanation.
            message = self._size_limits.explain(
                feeds, lambda other: self._engine.run(other | values, outputs)
            )
            if message is None:
                raise
            raise InferenceError(message) from error
