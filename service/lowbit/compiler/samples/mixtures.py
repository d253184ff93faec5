"""Mixes the user's samples with one another, into inputs like theirs that no model has been trained on."""

from collections.abc import Iterator, Sequence

import numpy as np

from lowbit.compiler.frontend.roles import is_mask
from lowbit.runtime.batching import Tensors

_SHARE = 0.25
"""How much of a mixture comes from the second sample."""


def mixtures(samples: Sequence[Tensors]) -> Iterator[Tensors]:
    """Floats are blended, which keeps their correlations. A sequence of ids takes a span of the other's."""
    rng = np.random.default_rng(0)
    for first, second in zip(samples, [*samples[1:], *samples[:1]], strict=True):
        place, mixed = rng.random(), dict(first)
        lengths = [int(np.count_nonzero(x[name])) for x in (first, second) for name in x if is_mask(name)]
        for name, x in first.items():
            y = second[name]
            if is_mask(name) or x.ndim != y.ndim:
                continue
            if x.dtype.kind == "f" or x.dtype == np.uint8:
                mixed[name] = _blended(x, y)
            elif x.dtype.kind == "i" and x.ndim > 1 and x.shape[:-1] == y.shape[:-1]:
                mixed[name] = _spliced(x, y, min(x.shape[-1], y.shape[-1], *lengths), place)
        yield mixed


def _blended(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    shared, blend = tuple(slice(size) for size in map(min, x.shape, y.shape)), x.copy()
    blend[shared] = np.where(x[shared] == y[shared], x[shared], (1 - _SHARE) * x[shared] + _SHARE * y[shared])
    return blend


def _spliced(x: np.ndarray, y: np.ndarray, length: int, place: float) -> np.ndarray:
    """The first and last tokens, which mark a text's ends, stay."""
    inner, spliced = max(0, length - 2), x.copy()
    count = min(inner, round(_SHARE * x.shape[-1] + 0.25), -(-inner // 2))
    start = 1 + int(place * (inner - count + 1))
    spliced[..., start : start + count] = y[..., start : start + count]
    return spliced
