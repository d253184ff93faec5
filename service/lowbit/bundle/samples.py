"""Synthetic inputs, for verifying, warming up and benchmarking a model."""

from collections.abc import Mapping, Sequence

import numpy as np

from lowbit.bundle.manifest import SampleSpec, TensorSpec

MOST_SYNTHETIC_VALUES = 1 << 27


def make_inputs(
    specs: Sequence[TensorSpec], samples: Mapping[str, SampleSpec], seed: int = 0
) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {spec.name: _make(spec, samples[spec.name], rng) for spec in specs}


def guess_shape(spec: TensorSpec, batch: int, free: int, takes_images: bool) -> tuple[int, ...]:
    """The input's shape with its free sizes filled in. An image gets three channels."""
    stated = (None, None) if spec.shape is None else spec.shape
    guesses = {0: batch, 1: 3 if takes_images and len(stated) == 4 else free}
    return tuple(size if isinstance(size, int) else guesses.get(i, free) for i, size in enumerate(stated))


def _make(spec: TensorSpec, sample: SampleSpec, rng: "np.random.Generator") -> np.ndarray:
    if spec.numpy_dtype.kind == "f":
        return np.asarray(rng.standard_normal(sample.shape), spec.numpy_dtype)
    integers = np.asarray(rng.integers(sample.low, sample.high, sample.shape, endpoint=True))
    if spec.dtype == "string":
        return integers.astype(str).astype(object)
    return integers.astype(spec.numpy_dtype)
