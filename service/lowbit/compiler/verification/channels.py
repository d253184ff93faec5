"""Finds an output's small-valued channels, whose error the large ones would hide.

A detector's output, for example, holds boxes in pixels beside scores from 0 to 1.
"""

from collections.abc import Iterator

import numpy as np

_GAP = 8.0
"""Channels form a group of their own if every larger channel is this many times their size."""
_MOST_GROUPS = 3
_FEWEST_VALUES = 8
_ROUNDING_NOISE = 1e-6


class ChannelSums:
    """The squared size and squared error of each channel along one axis, for each fold of the samples."""

    def __init__(self, axis: int, count: int) -> None:
        self.axis, self.count = axis, count
        self._folds: dict[int, np.ndarray] = {}
        self._nonzero, self._values = np.zeros(count, np.int64), 0
        self._is_signed = np.zeros(count, bool)

    def add(self, fold: int, expected: np.ndarray, difference: np.ndarray) -> None:
        want, wrong = (
            each.reshape(-1, self.count, int(np.prod(each.shape[self.axis + 1 :])))
            for each in (expected, difference)
        )
        sums = np.array([np.einsum("ijk,ijk->j", each, each) for each in (wrong, want)], np.float64)
        self._folds[fold] = self._folds.get(fold, 0) + sums
        self._nonzero += np.count_nonzero(want, axis=(0, 2))
        self._is_signed |= want.min(axis=(0, 2)) < 0
        self._values += want.size // self.count

    def small_groups(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each group's description, and its squared error and size as (folds, 2)."""
        # A channel that is mostly zero is small only because it is seldom active.
        active = np.flatnonzero(2 * self._nonzero > self._values)
        if self._values < _FEWEST_VALUES or len(active) < 2:
            return
        folds = np.stack(list(self._folds.values()))
        sizes = np.sqrt(folds[:, 1].sum(axis=0))
        order = active[np.argsort(-sizes[active], kind="stable")]
        gaps = np.flatnonzero(sizes[order[:-1]] > _GAP * sizes[order[1:]]) + 1
        for group in np.split(order, gaps)[1:_MOST_GROUPS]:
            is_noise = sizes[group[0]] < _ROUNDING_NOISE * sizes[order[0]] and self._is_signed[group].any()
            if sizes[group[0]] and not is_noise:
                words = f"in {len(group)} small-valued channels of axis {self.axis}"
                yield words, folds[:, :, group].sum(axis=2)
