"""Tests by running a model whether sequences of different lengths keep their answers when they are packed."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from lowbit.bundle.manifest import Manifest, SampleSpec
from lowbit.bundle.samples import make_inputs
from lowbit.compiler.frontend.roles import is_mask
from lowbit.errors import InferenceError, ModelError
from lowbit.runtime.batching import LENGTHS, PackedBatching, Tensors, split_padded
from lowbit.runtime.engine import Engine
from lowbit.runtime.packed_graph import NOT_PACKED, pack_graph, values_after_attention

_SHORT = ((1, 9), (2, 3), (1, 1), (1, 14))
"""The (rows, length) of each request in the first probe. The second has the longest that would be packed."""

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
    outputs = [value.name for value in packed.graph.output]
    # A label, or a score that has saturated, can stay the same by luck. What it is made from cannot.
    inner = [name for name in values_after_attention(packed.graph) if name not in outputs]
    packed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    try:
        engine = Engine(packed, files, repack=False)
    except ModelError:
        return None

    def run(feeds: Tensors, names: Sequence[str] | None = None) -> Tensors:
        return engine.run({LENGTHS: NOT_PACKED, **variables, **feeds}, names)

    def keeps_answers(shapes: Sequence[tuple[int, int]], axes: Mapping[str, Sequence[int]]) -> bool:
        requests = [_request(manifest, shape, seed) for seed, shape in enumerate(shapes)]
        parts = split_padded(run(PackedBatching.join(requests), list(axes)), requests, axes)
        return parts is not None and all(
            _same(part[name], alone)
            for part, request in zip(parts, requests, strict=True)
            for name, alone in run(request, list(axes)).items()
        )

    try:
        short = [run(_request(manifest, shape, seed)) for seed, shape in enumerate(_SHORT)]
        axes = {name: _token_axes(name, short) for name in outputs + _comparable(inner, short)}
        if not keeps_answers(_SHORT, axes):
            return None
        longest = _longest_that_runs(lambda length: run(_request(manifest, (1, length), 1), outputs))
        return {name: axes[name] for name in outputs} if keeps_answers(((1, 5), (1, longest)), axes) else None
    except InferenceError:
        return None


def _longest_that_runs(run: Callable[[int], object]) -> int:
    """A model may have fewer positions than packing allows."""

    def fails(length: int) -> bool:
        try:
            run(length)
        except InferenceError:
            return True
        return False

    most = PackedBatching.max_length
    return bisect_left(range(most), True, lo=_SHORT[-1][1], key=fails) - 1 if fails(most) else most


def _request(manifest: Manifest, shape: tuple[int, int], seed: int) -> Tensors:
    """The last row of every other request ends with padding of the caller's own."""
    samples = {name: SampleSpec(shape, each.low, each.high) for name, each in manifest.samples.items()}
    request = make_inputs(manifest.inputs, samples, seed)
    for name, value in request.items():
        if is_mask(name) and seed % 2:
            value[-1, -1] = 0
    return request


def _token_axes(name: str, short: Sequence[Tensors]) -> tuple[int, ...]:
    sizes = zip(short[0][name].shape, short[-1][name].shape, strict=False)
    return tuple(i for i, pair in enumerate(sizes) if pair == (_SHORT[0][1], _SHORT[-1][1]))


def _comparable(names: Sequence[str], short: Sequence[Tensors]) -> list[str]:
    """The float tensors that have the request's rows, and otherwise only fixed sizes and its length."""

    def follows_requests(name: str) -> bool:
        axes, first = _token_axes(name, short), short[0][name].shape
        return all(
            values[name].shape == (rows, *(length if i in axes else first[i] for i in range(1, len(first))))
            for values, (rows, length) in zip(short, _SHORT, strict=True)
        )

    tensors = (name for name in names if isinstance(short[0][name], np.ndarray))
    return [name for name in tensors if short[0][name].dtype.kind == "f" and follows_requests(name)]


def _same(packed: np.ndarray, alone: np.ndarray) -> bool:
    if packed.shape != alone.shape or alone.dtype.kind != "f":
        return np.array_equal(packed, alone)
    largest = float(np.abs(alone).max(initial=0, where=np.isfinite(alone)))  # A mask may leave -infinity.
    return np.allclose(packed, alone, rtol=0, atol=_TOLERANCE * largest)
