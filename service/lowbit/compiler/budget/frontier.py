"""The Pareto frontier of plans by size and predicted error, solved as a multiple-choice knapsack."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_RESOLUTION = 0.002
"""Of plans whose squared errors are this close, only the smallest is kept."""
_SMALLEST_ERROR = 1e-30


@dataclass(frozen=True)
class Frontier:
    """From the smallest plan to the most accurate."""

    picks: np.ndarray
    """(plans, layers) of indices into each layer's choices."""
    sizes: np.ndarray
    errors: np.ndarray


def frontier(sizes: Sequence[Sequence[int]], squared_errors: Sequence[Sequence[float]]) -> Frontier:
    """Takes the size and squared error of each layer's choices. Both add up over the layers."""
    total_sizes, total_errors, steps = np.zeros(1, np.int64), np.zeros(1), []
    for layer_sizes, layer_errors in zip(sizes, squared_errors, strict=True):
        total_sizes = np.add.outer(total_sizes, layer_sizes).reshape(-1)
        total_errors = np.add.outer(total_errors, layer_errors).reshape(-1)
        order = np.lexsort((total_errors, total_sizes))
        levels = np.floor(np.log(total_errors[order] + _SMALLEST_ERROR) / _RESOLUTION)
        kept = order[np.diff(np.minimum.accumulate(levels), prepend=np.inf) < 0]
        total_sizes, total_errors = total_sizes[kept], total_errors[kept]
        steps.append(np.divmod(kept, len(layer_sizes)))
    plans, current = np.empty((len(total_sizes), len(steps)), np.int8), np.arange(len(total_sizes))
    for layer, (parents, choices) in reversed(list(enumerate(steps))):
        plans[:, layer], current = choices[current], parents[current]
    return Frontier(plans, total_sizes, np.sqrt(total_errors))
