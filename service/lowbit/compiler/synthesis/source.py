"""The interface of a kind of synthetic input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from lowbit.runtime.batching import Tensors

Maker = Callable[[np.random.Generator], Iterator[Tensors]]
"""Gives samples, each with the inputs that it understands. The other inputs are filled in at random."""


@dataclass(frozen=True)
class Source:
    """One guess at what a model's inputs are like."""

    description: str
    fitting: Maker
    checking: Maker
    """Samples of other kinds than those fitted, since a fit flatters its own kind."""
    ranked: int
    """How many samples are run once for each layer, to show how much it matters."""
    probed: int = 1
    """The largest sample is among this many of the first."""


def sample_count(total_values: int, sample_values: int, least: int, most: int) -> int:
    return min(max(total_values // max(1, sample_values), least), most)
