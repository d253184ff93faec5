"""Tests by running a model whether sequences of different lengths keep their answers when they are packed."""

from collections.abc import Mapping

import numpy as np
import onnx

from lowbit.bundle.manifest import Manifest, SampleSpec
from lowbit.bundle.samples import make_inputs
from lowbit.compiler.frontend.roles import is_mask
from lowbit.errors import InferenceError, ModelError
from lowbit.runtime.batching import LENGTHS, PackedBatching, Tensors, split_padded
from lowbit.runtime.engine import Engine
from lowbit.runtime.packed_graph import NOT_PACKED, pack_graph

_SHORT = ((1, 9), (2, 3), (1, 1), (1, 14))
_LONG = ((1, 5), (1, 251))
"""The (rows, length) of each request in a probe. A model may well be too short for the second probe."""

_TOLERANCE = 1e-5


def find_token_axes(
    graph: onnx.ModelProto, files: Mapping[str, np.ndarray], manifest: Manifest, variables: Tensors
) -> dict[str, tuple[int, ...]] | None:
    """The axes of each output that run over the tokens, or None if the model cannot be packed."""
    takes_tokens = all(
        len(spec.shape or ()) == 2 and not any(isinstance(size, int) for size in spec.shape or ())
        for spec in manifest.inputs
    )
    packed = onnx.ModelProto()
    packed.CopyFrom(graph)
    if not (
        manifest.batchable and manifest.samples and takes_tokens and pack_graph(packed, manifest.samples)
    ):
        return None
    try:
        engine = Engine(packed, files, repack=False)
    except ModelError:
        return None

    def run(feeds: Tensors) -> Tensors:
        return engine.run({LENGTHS: NOT_PACKED, **variables, **feeds})

    axes = None
    for shapes in (_SHORT, _LONG):
        requests = [_request(manifest, shape, seed) for seed, shape in enumerate(shapes)]
        try:
            alone = list(map(run, requests))
        except InferenceError:
            break
        axes = axes or _axes_that_follow(alone[0], alone[-1], shapes[0][1], shapes[-1][1])
        try:
            parts = split_padded(run(PackedBatching.join(requests)), requests, axes)
        except InferenceError:
            return None
        if parts is None or not all(
            _same(part[name], answer[name])
            for part, answer in zip(parts, alone, strict=True)
            for name in answer
        ):
            return None
    return axes


def _request(manifest: Manifest, shape: tuple[int, int], seed: int) -> Tensors:
    """The last row of every other request ends with padding of the caller's own."""
    samples = {name: SampleSpec(shape, each.low, each.high) for name, each in manifest.samples.items()}
    request = make_inputs(manifest.inputs, samples, seed)
    for name, value in request.items():
        if is_mask(name) and seed % 2:
            value[-1, -1] = 0
    return request


def _axes_that_follow(a: Tensors, b: Tensors, a_length: int, b_length: int) -> dict[str, tuple[int, ...]]:
    sizes = {name: zip(a[name].shape, b[name].shape, strict=False) for name in a}
    return {
        name: tuple(i for i, pair in enumerate(sizes[name]) if pair == (a_length, b_length)) for name in a
    }


def _same(packed: np.ndarray, alone: np.ndarray) -> bool:
    if packed.shape != alone.shape or alone.dtype.kind != "f":
        return np.array_equal(packed, alone)
    largest = float(np.abs(alone).max(initial=0))
    return bool(np.isfinite(largest)) and np.allclose(packed, alone, rtol=0, atol=_TOLERANCE * largest)
