"""The plans that no other beats in both size and predicted error: a multiple-choice knapsack."""

from collections.abc import Sequence

import numpy as np

_RESOLUTION = 0.002
"""Of plans whose squared errors are this close, only the smallest is kept."""
_SMALLEST_ERROR = 1e-30


def frontier(sizes: Sequence[Sequence[int]], squared_errors: Sequence[Sequence[float]]) -> np.ndarray:
    """For each layer, its choices' sizes and errors, which add up over layers.

    Returns (plans, layers) of indices into the choices, from the smallest plan to the most accurate.
    """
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
    return plans
