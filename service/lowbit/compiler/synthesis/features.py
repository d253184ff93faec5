"""Random values, for inputs that are not recognised as text, images or sound."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from lowbit.bundle.manifest import SampleSpec
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import constant, is_op, only_reader
from lowbit.compiler.synthesis.source import Source, sample_count
from lowbit.runtime.batching import Tensors

_Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
_FITTED: Sequence[_Draw] = (lambda rng, shape: rng.standard_normal(shape, np.float32),)
_CHECKED: Sequence[_Draw] = (
    lambda rng, shape: rng.laplace(0, 0.7, shape),
    lambda rng, shape: rng.uniform(-2, 2, shape),
    lambda rng, shape: rng.normal(0, 0.6, shape),
    lambda rng, shape: rng.normal(rng.uniform(-0.5, 0.5), 1, shape),
)
_FITTED_VALUES, _CHECKED_VALUES = 1 << 19, 1 << 16
_WIDE_RANGE = 100


def _standardisation(
    value: ir.Value, shape: tuple[int, ...]
) -> tuple[np.ndarray | float, np.ndarray | float]:
    """Each feature's mean and spread, if the graph starts by taking those out."""
    node = only_reader(value)
    if node and node.op_type == "Scaler" and {"offset", "scale"} <= node.attributes.keys():
        mean, spread, inverts = (
            np.array(node.attributes["offset"].value),
            np.array(node.attributes["scale"].value),
            True,
        )
    elif node and is_op(node, "Sub") and (scaling := only_reader(node.outputs[0], "Div", "Mul")):
        offset, scale = constant(node.inputs[1]), constant(scaling.inputs[1])
        if offset is None or scale is None:
            return 0.0, 1.0
        mean, spread, inverts = offset, scale, is_op(scaling, "Mul")
    else:
        return 0.0, 1.0
    if not spread.all() or np.broadcast_shapes(mean.shape, spread.shape, shape) != shape:
        return 0.0, 1.0
    return mean, 1 / spread if inverts else spread


def sources(model: FloatModel, recipes: Mapping[str, SampleSpec]) -> Iterator[Source]:
    floats = {
        spec.name: _standardisation(value, recipes[spec.name].shape)
        for spec, value in zip(model.inputs, model.ir.graph.inputs, strict=False)
        if spec.numpy_dtype.kind == "f"
    }
    size = sum(math.prod(each.shape) for each in recipes.values())

    def samples(draws: Sequence[_Draw], count: int, gain: int, rng: np.random.Generator) -> Iterator[Tensors]:
        for index in range(count):
            draw = draws[index % len(draws)]
            yield {
                name: draw(rng, recipes[name].shape) * gain * spread + mean
                for name, (mean, spread) in floats.items()
            }

    for gain in (1, _WIDE_RANGE) if floats else (1,):
        yield Source(
            "random values" if gain == 1 else f"random values of about {gain}",
            partial(samples, _FITTED, sample_count(_FITTED_VALUES, size, 8, 256), gain),
            partial(samples, _CHECKED, sample_count(_CHECKED_VALUES, size, 4, 32), gain),
            sample_count(_CHECKED_VALUES // 4, size, 1, 16),
        )
