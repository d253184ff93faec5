"""Explains a failed run whose cause is an input that is longer than the model allows.

A graph does not state such a limit. It follows from some table of positions, and the operator that trips over
it gives a message about its own shapes. So the limit is found by running the model at other lengths.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from lowbit.bundle.manifest import TensorSpec
from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors
from lowbit.runtime.engine import OutOfMemoryError

_LEAST_LIMIT = 4  # sizes of 1 broadcast, so a lower "limit" is more likely two inputs that disagree
_ROUND_SIZE = 256
_MOST_REMEMBERED = 64

_Axes = tuple[tuple[str, int], ...]
"""Free axes that vary together, each as an input's name and the axis's number."""


class SizeLimits:
    def __init__(self, inputs: Sequence[TensorSpec], batchable: bool) -> None:
        self._inputs = inputs
        self._batchable = batchable
        self._known: dict[Hashable, int] = {}

    def explain(self, feeds: Mapping[str, np.ndarray], run: Callable[[Tensors], object]) -> str | None:
        """For feeds that ``run`` has refused: a message if one of their sizes is past a limit.

        A trial that runs out of memory raises that, so that the server can try again with more.
        """
        for size, axes in self._free_axes(feeds):
            key = (axes, *self._shapes(feeds, axes, 0).values())
            limit = self._known.get(key) or _find_limit(size, self._prober(feeds, axes, run))
            if limit is not None and size > limit:
                if len(self._known) < _MOST_REMEMBERED:
                    self._known[key] = limit
                (name, axis), others = axes[0], sorted({name for name, _ in axes} - {axes[0][0]})
                return (
                    f"Input {name!r} has size {size} on axis {axis}, and the model's limit is {limit};"
                    f" shorten or split it{f', and likewise {others}' if others else ''}."
                )
        return None

    def _free_axes(self, feeds: Mapping[str, np.ndarray]) -> list[tuple[int, _Axes]]:
        """Groups the free axes by their size, keeping first axes apart. The longest come first."""
        groups = defaultdict[tuple[int, bool], list[tuple[str, int]]](list)
        for spec in self._inputs:
            for axis, size in enumerate(feeds[spec.name].shape):
                is_free = spec.shape is None or not isinstance(spec.shape[axis], int)
                if is_free and size > _LEAST_LIMIT and (axis or not self._batchable):
                    groups[size, axis == 0].append((spec.name, axis))
        return [(size, tuple(axes)) for (size, _), axes in sorted(groups.items(), reverse=True)]

    def _shapes(self, feeds: Mapping[str, np.ndarray], axes: _Axes, size: int) -> dict[str, tuple[int, ...]]:
        return {
            spec.name: tuple(
                size if (spec.name, axis) in axes else 1 if self._batchable and not axis else own
                for axis, own in enumerate(feeds[spec.name].shape)
            )
            for spec in self._inputs
        }

    def _prober(
        self, feeds: Mapping[str, np.ndarray], axes: _Axes, run: Callable[[Tensors], object]
    ) -> Callable[[int], bool]:
        def runs_at(size: int) -> bool:
            shapes = self._shapes(feeds, axes, size)
            try:
                run({name: _plain_like(feeds[name], shape) for name, shape in shapes.items()})
            except OutOfMemoryError:
                raise
            except InferenceError:
                return False
            return True

        return runs_at


def _plain_like(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Repeats the first element, so that a bad one further on is not taken for a limit.

    Positions, which count up from 0 along the last axis, still do.
    """
    if not value.size:
        return np.zeros(shape, value.dtype)
    if value.ndim and value.dtype.kind == "i":
        row = value[(0,) * (value.ndim - 1)]
        if len(row) > 1 and np.array_equal(row, np.arange(len(row))):
            return np.broadcast_to(np.arange(shape[-1], dtype=value.dtype), shape).copy()
    return np.full(shape, value.flat[0], value.dtype)


def _find_limit(size: int, runs_at: Callable[[int], bool]) -> int | None:
    """The greatest size that runs, if ``size`` is past it. Most trials are too long, since those end soon."""
    if runs_at(size):
        return None
    bad, good = size, 1 << (size - 1).bit_length() - 1
    while not runs_at(good):
        bad, good = good, good // 2
        if good < _LEAST_LIMIT:
            return None
    guess = good + 1  # most limits are powers of two
    while good < guess < bad:
        good, bad = (guess, bad) if runs_at(guess) else (good, guess)
        guess = (good + bad) // 2
    # A model that wants multiples of some size has no limit: it fails at an odd size, or runs further on.
    return good if runs_at(good // 4 | 1) and not runs_at(size + -size % _ROUND_SIZE) else None
