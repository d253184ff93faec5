"""Learns about a model by running it: which made-up inputs it takes, and whether requests can be batched."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from lowbit.bundle.manifest import SampleSpec, TensorSpec
from lowbit.bundle.samples import MOST_MADE_UP_VALUES, make_inputs
from lowbit.compiler.frontend.roles import is_mask, smallest_table
from lowbit.errors import InferenceError

Tensors = dict[str, np.ndarray]
Run = Callable[[Tensors], Tensors]

_FREE_SIZES = (16, 64, 224, 3, 1)
_FREE_IMAGE_SIZES = (224, 64, 16, 3, 1)
_ROW_TOLERANCE = 1e-4
_PROBED_ROWS = (2, 1, 1, 2)
_LOWEST_REQUEST, _HIGHEST_REQUEST = 1, 2


def find_samples(
    run: Run, inputs: Sequence[TensorSpec], model: ir.Model, known_shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, SampleSpec]:
    """The first recipe on which the model runs. Raises the first failure if there is none."""
    values = {value.name: value for value in model.graph.inputs}
    failures = []
    for shapes in _candidate_shapes(inputs, known_shapes):
        if sum(map(math.prod, shapes.values())) > MOST_MADE_UP_VALUES:
            failures.append(InferenceError("The inputs are too large to make up."))
            continue
        for other_range in ((0, 1), (1, 1), (0, 0)):
            samples = {
                spec.name: SampleSpec(shapes[spec.name], *_range(spec, values[spec.name], other_range))
                for spec in inputs
            }
            try:
                run(make_inputs(inputs, samples))
                return samples
            except InferenceError as error:
                failures.append(error)
    raise failures[0]


def _candidate_shapes(
    inputs: Sequence[TensorSpec], known: Mapping[str, tuple[int, ...]]
) -> Iterator[Mapping[str, tuple[int, ...]]]:
    if known:
        yield known
    takes_images = any(len(spec.shape or ()) == 4 and spec.numpy_dtype.kind == "f" for spec in inputs)
    takes_images &= not any(spec.numpy_dtype.kind == "i" for spec in inputs)
    sizes = _FREE_IMAGE_SIZES if takes_images else _FREE_SIZES
    for first, free in [*((1, size) for size in sizes), (16, 16)]:
        yield {spec.name: _shape(spec, first, free, takes_images) for spec in inputs}


def _shape(spec: TensorSpec, first: int, free: int, takes_images: bool) -> tuple[int, ...]:
    stated = (None, None) if spec.shape is None else spec.shape
    guesses = {0: first, 1: 3 if takes_images and len(stated) == 4 else free}
    return tuple(
        size if isinstance(size, int) else guesses.get(axis, free) for axis, size in enumerate(stated)
    )


def _range(spec: TensorSpec, value: ir.Value, otherwise: tuple[int, int]) -> tuple[int, int]:
    if spec.numpy_dtype.kind in "iu" and (entries := smallest_table(value)) and not is_mask(value):
        return 0, min(entries - 1, np.iinfo(spec.numpy_dtype).max)
    if is_mask(value):
        return 1, 1
    return (0, 255) if spec.dtype == "uint8" and otherwise == (0, 1) else otherwise


def treats_rows_apart(run: Run, inputs: Sequence[TensorSpec], samples: Mapping[str, SampleSpec]) -> bool:
    """Whether requests joined along axis 0 get the answers that they get alone."""
    if not samples or not all(spec.shape and not isinstance(spec.shape[0], int) for spec in inputs):
        return False
    requests = [_request(inputs, samples, rows, seed) for seed, rows in enumerate(_PROBED_ROWS)]
    try:
        alone = [run(request) for request in requests]
        joined = run(_join(requests))
        others = _request(inputs, samples, sum(_PROBED_ROWS[1:]), seed=len(requests))
        beside_others = run(_join([requests[0], others]))
    except InferenceError:
        return False
    for name, together in joined.items():
        if together.shape[:1] != (sum(_PROBED_ROWS),):
            return False
        parts = np.split(together, np.cumsum(_PROBED_ROWS)[:-1])
        if not all(_same(part, answer[name]) for part, answer in zip(parts, alone, strict=True)):
            return False
        # A batch of the same size rounds in the same way, so here even small values must agree.
        if not _same(parts[0], beside_others[name][: len(parts[0])], value_by_value=True):
            return False
    return True


def _join(requests: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}


def _request(
    inputs: Sequence[TensorSpec], samples: Mapping[str, SampleSpec], rows: int, seed: int
) -> Tensors:
    """Requests differ in size, range and padding, which would show through any statistic of the batch."""
    resized = {name: SampleSpec((rows, *s.shape[1:]), s.low, s.high) for name, s in samples.items()}
    request = make_inputs(inputs, resized, seed)
    for name, value in request.items():
        if value.dtype.kind == "f":
            value *= 1 + seed
        elif "mask" in name.lower() and value.ndim == 2 and value.shape[1] > seed:
            value[:, value.shape[1] - seed :] = 0
        elif value.dtype.kind in "iub" and seed in (_LOWEST_REQUEST, _HIGHEST_REQUEST):
            value[...] = samples[name].low if seed == _LOWEST_REQUEST else samples[name].high
    return request


def _same(a: np.ndarray, b: np.ndarray, value_by_value: bool = False) -> bool:
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    finite = np.isfinite(b)
    if b.size and not finite.any():
        return False  # Nothing but NaN shows nothing.
    tolerance = max(_ROW_TOLERANCE, 4 * float(np.finfo(b.dtype).eps))
    largest = 0.0 if value_by_value else float(np.abs(b[finite]).max(initial=0))
    return np.allclose(a, b, rtol=tolerance, atol=tolerance * largest, equal_nan=True)
