"""Gathers statistics of each layer's inputs, for as many layers at a time as fit in a fixed memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from lowbit.compiler import Progress
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.quantization.layers import Layer
from lowbit.compiler.quantization.taps import Tap, layer_taps, sample_rows, watch
from lowbit.compiler.samples.trials import Trials

MEMORY_BYTES = 1 << 30
WIDEST_SPAN = 6144
"""A deeper layer is cut into spans, and what correlates across them is ignored."""
_BUFFERED_ROWS = 512  # Adding fewer rows at a time is bound by memory, not arithmetic.
_CHECKING_ROWS = 512
_ENOUGH_ROWS, _ENOUGH_ROWS_PER_DEPTH = 8192, 8


class Statistics:
    """The Hessian of a layer's inputs, and some held-back rows on which to measure its error."""

    def __init__(self, taps: tuple[Tap, ...], depth: int, with_hessians: bool) -> None:
        self.taps = taps
        self.spans = _spans(depth) if with_hessians and taps and not taps[0].is_lookup else []
        self.hessians: list[np.ndarray] = []
        """For each span, the sum of x x^T over the fitting rows. A convolution's groups are pooled."""
        self.rows = 0
        self.enough_rows = max(_ENOUGH_ROWS, _ENOUGH_ROWS_PER_DEPTH * depth)
        """More of an image's patches than this add little but time."""
        self.checking_rows: list[np.ndarray] = []
        self._buffer: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        self._buffer.append(rows.reshape(-1, rows.shape[-1]))
        if sum(map(len, self._buffer)) >= _BUFFERED_ROWS:
            self.flush()

    def flush(self) -> None:
        if not self._buffer:
            return
        rows, self._buffer = np.concatenate(self._buffer), []
        self.rows += len(rows)
        for index, span in enumerate(self.spans):
            with np.errstate(all="ignore"):  # Whoever uses a Hessian checks that it is finite.
                product = rows[:, span].T @ rows[:, span]
                if index < len(self.hessians):
                    self.hessians[index] += product
                else:
                    self.hessians.append(product)


def _spans(depth: int) -> list[slice]:
    edges = np.linspace(0, depth, -(-depth // WIDEST_SPAN) + 1).astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(edges)]


def gather(
    model: FloatModel, trials: Trials, layers: Sequence[Layer], with_hessians: bool, progress: Progress
) -> Iterator[tuple[Statistics, list[Layer]]]:
    """Each set of statistics with the layers that share it. The model is run again for each round."""
    sharing: dict[tuple[tuple[Tap, ...], int], list[Layer]] = {}
    for layer in layers:
        sharing.setdefault((layer_taps(model.ir, layer), layer.depth), []).append(layer)
    waiting = list(sharing)
    while waiting:
        sizes = [
            4 * depth * (min(depth, WIDEST_SPAN) + _BUFFERED_ROWS + _CHECKING_ROWS) for _, depth in waiting
        ]
        count = max(1, int(np.searchsorted(np.cumsum(sizes), MEMORY_BYTES)))
        keys, waiting = waiting[:count], waiting[count:]
        gathered = [Statistics(*key, with_hessians) for key in keys]
        _observe(model, trials, gathered, progress)
        for key in keys:
            yield gathered.pop(0), sharing[key]


def _observe(model: FloatModel, trials: Trials, gathered: list[Statistics], progress: Progress) -> None:
    taps = [(each, tap) for each in gathered for tap in each.taps]
    if not taps:
        return
    # A layer's own error is only reported, and says little unless the samples are the user's.
    fitting, checking = trials.fitting(), trials.checking.feeds if trials.is_real else ()
    rng, feeds = np.random.default_rng(0), [*fitting, *checking]
    share = -(-_CHECKING_ROWS // max(1, len(checking)))
    for index, values in enumerate(watch(model, [tap.value for _, tap in taps], feeds)):
        progress("Running the calibration samples", index / len(feeds))
        for each, tap in taps:
            if not values[tap.value].size:
                continue
            rows = tap.rows(values[tap.value], -(-each.enough_rows // len(fitting)), rng)
            rows = rows if tap.window else trials.padding.real_rows(feeds[index], rows)
            if index >= len(fitting):
                each.checking_rows.append(sample_rows(rows, share, rng))
            elif each.spans:
                each.add(rows)
    for each in gathered:
        each.flush()
