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
        """For feeds that ``run`` has refused: a message if one of their sizes is past a limit."""
        for size, axes in self._free_axes(feeds):
            key = (axes, *self._shapes(feeds, axes, 0).values())
            try:
                limit = self._known.get(key) or _find_limit(size, self._prober(feeds, axes, run))
            except (OutOfMemoryError, MemoryError):
                continue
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
            """Each input repeats its first value, so that a bad value further on is not taken for a limit."""
            shapes = self._shapes(feeds, axes, size).items()
            firsts = {name: feeds[name].flat[0] if feeds[name].size else 0 for name, _ in shapes}
            try:
                run({name: np.full(shape, firsts[name], feeds[name].dtype) for name, shape in shapes})
            except OutOfMemoryError:
                raise
            except InferenceError:
                return False
            return True

        return runs_at


def _find_limit(size: int, runs_at: Callable[[int], bool]) -> int | None:
    """The greatest size that runs, if ``size`` is past it. Short sizes go first, since they are cheap."""
    good, bad = 0, _LEAST_LIMIT
    while bad < size:
        if runs_at(bad):
            good = bad
        elif good:
            break
        bad *= 2
    if not good or (bad >= size and runs_at(size)):
        return None
    bad = min(bad, size)
    guess = good + 1  # most limits are powers of two
    while good < guess < bad:
        good, bad = (guess, bad) if runs_at(guess) else (good, guess)
        guess = (good + bad) // 2
    # A model that wants multiples of some size has no limit: it fails just below, or runs further on.
    return good if runs_at(good - 1) and not runs_at(size + -size % _ROUND_SIZE) else None
