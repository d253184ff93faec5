"""Checks tensors against a model's inputs, with errors that say what was expected."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from lowbit.bundle.manifest import TensorSpec
from lowbit.errors import InvalidInputError


def describe_shape(spec: TensorSpec) -> str:
    if spec.shape is None:
        return "[...]"
    return "[" + ", ".join("?" if size is None else str(size) for size in spec.shape) + "]"


def check_names(specs: Sequence[TensorSpec], names: Collection[str]) -> None:
    expected = [spec.name for spec in specs]
    for name in names:
        if name not in expected:
            raise InvalidInputError(f"The model has no input {name!r}; its inputs are {expected}.")
    for name in expected:
        if name not in names:
            raise InvalidInputError(f"Input {name!r} is missing; the model's inputs are {expected}.")


def check_shapes(specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]]) -> None:
    for spec in specs:
        shape = shapes[spec.name]
        if not spec.accepts(shape):
            raise InvalidInputError(
                f"Input {spec.name!r} has shape {list(shape)}, but the model expects {describe_shape(spec)}."
            )


def check_feeds(specs: Sequence[TensorSpec], feeds: Mapping[str, np.ndarray]) -> None:
    check_names(specs, feeds)
    for spec in specs:
        if feeds[spec.name].dtype != spec.numpy_dtype:
            raise InvalidInputError(
                f"Input {spec.name!r} has type {feeds[spec.name].dtype}, but the model expects {spec.dtype}."
            )
    check_shapes(specs, {name: value.shape for name, value in feeds.items()})
