"""Finds shapes and value ranges for synthetic inputs that a model accepts, by trying them."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from lowbit.bundle.manifest import SampleSpec, TensorSpec
from lowbit.bundle.samples import MOST_SYNTHETIC_VALUES, guess_shape, make_inputs
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.frontend.roles import is_mask, smallest_table
from lowbit.compiler.serialize import Run
from lowbit.errors import InferenceError

_Shapes = Mapping[str, tuple[int, ...]]
_FREE_SIZES = (16, 64, 224, 3, 1)
_FREE_IMAGE_SIZES = (224, 64, 16, 3, 1)


def find_recipes(run: Run, model: FloatModel, known_shapes: _Shapes) -> dict[str, SampleSpec]:
    """The first recipe on which the model runs. Raises the first failure if there is none."""
    inputs, values = model.inputs, {value.name: value for value in model.ir.graph.inputs}
    failures = []
    for shapes in _candidate_shapes(inputs, known_shapes):
        if sum(map(math.prod, shapes.values())) > MOST_SYNTHETIC_VALUES:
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


def _candidate_shapes(inputs: Sequence[TensorSpec], known: _Shapes) -> Iterator[_Shapes]:
    if known:
        yield known
    takes_images = any(len(spec.shape or ()) == 4 and spec.numpy_dtype.kind == "f" for spec in inputs)
    takes_images &= not any(spec.numpy_dtype.kind == "i" for spec in inputs)
    sizes = _FREE_IMAGE_SIZES if takes_images else _FREE_SIZES
    for first, free in [*((1, size) for size in sizes), (16, 16)]:
        yield {spec.name: guess_shape(spec, first, free, takes_images) for spec in inputs}


def _range(spec: TensorSpec, value: ir.Value, otherwise: tuple[int, int]) -> tuple[int, int]:
    if is_mask(spec.name):
        return 1, 1
    if spec.numpy_dtype.kind in "iu" and (entries := smallest_table(value)):
        return 0, min(entries - 1, np.iinfo(spec.numpy_dtype).max)
    return (0, 255) if spec.dtype == "uint8" and otherwise == (0, 1) else otherwise
