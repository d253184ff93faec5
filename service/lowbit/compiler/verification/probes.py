"""Probes: the source model's answers at small, odd and large input sizes, for checking a rewritten graph."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lowbit.bundle.manifest import SampleSpec, TensorSpec
from lowbit.bundle.samples import make_inputs
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.frontend.roles import is_mask
from lowbit.compiler.serialize import Run
from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors

_Shapes = dict[str, tuple[int, ...]]

_LARGE_SIZES = (1031, 509, 301, 131, 67)
_ROUND_SIZE = 32
"""Models that halve an image and join the halves again take only multiples of this."""
_MOST_PRODUCTS = 4e9
_MOST_INPUT_VALUES = 1 << 20
_PIXELS_PER_TOKEN = 256
_COLOURS = 3


@dataclass(frozen=True)
class Probe:
    feeds: Tensors
    expected: Tensors

    def __str__(self) -> str:
        return ", ".join(f"{name} {list(value.shape)}" for name, value in self.feeds.items())


def make_probes(run: Run, model: FloatModel, recipes: Mapping[str, SampleSpec]) -> list[Probe]:
    """One at the recipes' own sizes, then one of each kind of size that the model accepts."""
    if len(recipes) < len(model.inputs):
        return []
    probes, tried = [], []
    for alternatives in _kinds_of_size(model, {name: recipe.shape for name, recipe in recipes.items()}):
        for shapes in alternatives:
            if shapes in tried:
                continue
            tried.append(shapes)
            with suppress(InferenceError):
                feeds = _feeds(model.inputs, recipes, shapes)
                probes.append(Probe(feeds, run(feeds)))
                break
    return probes


def _kinds_of_size(model: FloatModel, usual: _Shapes) -> Iterator[list[_Shapes]]:
    """For each kind, the shapes to try in turn. Their cost is estimated, so that compiles are repeatable."""
    weights = sum(v.const_value.size for v in model.ir.graph.initializers.values() if v.const_value)

    def sized(rows: int, size: int, step: int = 0) -> _Shapes:
        return _resized(model.inputs, usual, rows, size, step)

    def is_cheap(shapes: _Shapes) -> bool:
        tokens = max((_tokens(spec, shapes[spec.name]) for spec in model.inputs), default=0)
        values = sum(map(math.prod, shapes.values()))
        return weights * tokens <= _MOST_PRODUCTS and values <= _MOST_INPUT_VALUES

    yield [usual]
    yield [sized(1, 1), sized(1, 2), sized(1, _ROUND_SIZE)]
    yield [sized(3, 7, 2), sized(3, 7), sized(3, 37, 2), sized(3, _ROUND_SIZE, _ROUND_SIZE), sized(3, 0)]
    has_only_rows = sized(1, 1) == sized(1, 2)
    large = [
        sized(size, 0) if has_only_rows else sized(1, size, step) for size in _LARGE_SIZES for step in (2, 0)
    ]
    rounded = [sized(1, size * _ROUND_SIZE, _ROUND_SIZE) for size in (9, 2)]
    at_any_cost = [] if has_only_rows else [sized(1, _LARGE_SIZES[-1])]
    yield [*filter(is_cheap, large + rounded), *at_any_cost]


def _resized(inputs: Sequence[TensorSpec], usual: _Shapes, rows: int, size: int, step: int) -> _Shapes:
    """Free first axes get ``rows``. Other free sizes start at ``size``, and each new name adds ``step``.

    A ``size`` of 0 leaves them as usual.
    """
    chosen: dict[str | int, int] = {}
    shapes = {}
    for spec in inputs:
        shape = list(usual[spec.name])
        for axis in _free_axes(spec, usual[spec.name]):
            name = (spec.shape[axis] if spec.shape else None) or axis
            if axis and size and name not in chosen:
                chosen[name] = size + step * len(chosen)
            shape[axis] = chosen.get(name, shape[axis]) if axis else rows
        shapes[spec.name] = tuple(shape)
    return shapes


def _free_axes(spec: TensorSpec, shape: tuple[int, ...]) -> list[int]:
    free = [axis for axis, size in enumerate(spec.shape or [None] * len(shape)) if not isinstance(size, int)]
    has_colours = len(shape) == 4 and shape[1] == _COLOURS
    return [axis for axis in free if axis != 1 or not has_colours]


def _tokens(spec: TensorSpec, shape: tuple[int, ...]) -> float:
    """Roughly how often a run on this input uses each weight."""
    if len(shape) >= 4 and spec.numpy_dtype.kind == "f":
        return math.prod(shape) / _COLOURS / _PIXELS_PER_TOKEN
    return math.prod(shape[axis] for axis in _free_axes(spec, shape))


def _feeds(inputs: Sequence[TensorSpec], recipes: Mapping[str, SampleSpec], shapes: _Shapes) -> Tensors:
    feeds = make_inputs(
        inputs, {name: SampleSpec(shapes[name], r.low, r.high) for name, r in recipes.items()}
    )
    for name, value in feeds.items():
        if is_mask(name) and value.ndim == 2 and len(value) > 1 and value.dtype.kind in "iub":
            value[-1, (value.shape[1] + 1) // 2 :] = 0
    return feeds


def deviations(run: Run, probes: Sequence[Probe], floats_only: bool = False) -> list[float]:
    """For each probe, the error of the worst output. It is infinite if the run fails or a shape differs.

    A float output's error is relative to its size there or at the first probe, whichever is larger, since a
    single value may happen to be near 0. For other outputs it is the share of values that differ.
    """
    scales = {name: _root_mean_square(x[_ordinary(x)]) for p in probes[:1] for name, x in _floats(p).items()}
    errors = []
    for probe in probes:
        try:
            actual = run(probe.feeds)
        except InferenceError:
            errors.append(math.inf)
            continue
        compared = _floats(probe) if floats_only else probe.expected
        errors.append(max((_error(x, actual[k], scales.get(k, 0)) for k, x in compared.items()), default=0))
    return errors


def _floats(probe: Probe) -> Tensors:
    return {name: value for name, value in probe.expected.items() if value.dtype.kind == "f"}


def _error(expected: np.ndarray, actual: np.ndarray, least_scale: float) -> float:
    if expected.shape != actual.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    with np.errstate(all="ignore"):
        if not (ordinary := _ordinary(expected)).all():
            extreme = ~ordinary & ~np.isnan(expected)
            if not np.allclose(actual[extreme], expected[extreme], rtol=0.5):
                return math.inf
            expected, actual = expected[ordinary], actual[ordinary]
        difference = _root_mean_square(actual - expected)
    scale = max(_root_mean_square(expected), least_scale)
    return difference and (difference / scale if scale and math.isfinite(difference) else math.inf)


def _ordinary(values: np.ndarray) -> np.ndarray:
    """Masked scores are near the lowest float, and would drown every real error."""
    return np.asarray(np.abs(values) < np.finfo(values.dtype).max / 4)


def _root_mean_square(values: np.ndarray) -> float:
    flat = np.ravel(values)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64) / flat.size) if flat.size else 0.0


def borne_out(spec: TensorSpec, probes: Sequence[Probe]) -> TensorSpec:
    """An output's description without the stated sizes that a probe contradicts."""
    seen = [probe.expected[spec.name].shape for probe in probes]
    if spec.shape is None or any(len(shape) != len(spec.shape) for shape in seen):
        return TensorSpec(spec.name, spec.dtype, None)
    sizes = (
        None if isinstance(size, int) and any(shape[axis] != size for shape in seen) else size
        for axis, size in enumerate(spec.shape)
    )
    return TensorSpec(spec.name, spec.dtype, tuple(sizes))
