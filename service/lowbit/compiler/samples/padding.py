"""Keeps padded token positions, which nobody reads, out of the statistics and the errors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lowbit.compiler.serialize import Run
from lowbit.compiler.verification.comparison import compare, worst_error
from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors

_TOLERANCE = 2e-3  # Enough for a float16 model's rounding.


@dataclass(frozen=True)
class Padding:
    mask: str | None = None
    """The attention mask, of (batch, tokens), if a test run showed that its zeros mark unused positions."""

    def real_rows(self, feeds: Tensors, rows: np.ndarray) -> np.ndarray:
        """Drops the rows of padded positions, if there is one row for each position."""
        if self.mask is None or len(rows) != feeds[self.mask].size or feeds[self.mask].all():
            return rows
        return np.asarray(rows[feeds[self.mask].reshape(-1) != 0])

    def real_outputs(self, feeds: Tensors, outputs: Tensors) -> Tensors:
        if self.mask is None or feeds[self.mask].all():
            return outputs
        real = feeds[self.mask] != 0
        return {
            name: y[real][None] if y.ndim > 2 and y.shape[:2] == real.shape else y
            for name, y in outputs.items()
        }

    def answers(self, run: Run, feeds: Iterable[Tensors]) -> Iterator[Tensors]:
        return (self.real_outputs(each, run(each)) for each in feeds)


def remove_padding(run: Run, samples: list[Tensors], masks: Sequence[str]) -> tuple[list[Tensors], Padding]:
    """Cuts padding off where the model allows that, and says how to ignore what remains."""
    for name in masks:
        values = [sample[name] for sample in samples]
        if not all(mask.ndim == 2 and np.isin(mask, (0, 1)).all() for mask in values):
            continue
        padded = [sample for sample in samples if sample[name].any() and not sample[name].all()]
        if not padded:
            continue
        padding, probe = Padding(name), min(padded, key=lambda sample: sample[name].mean())
        trimmed = _trimmed(probe, name)
        if trimmed[name].size < probe[name].size and _same_answers(run, padding, probe, trimmed):
            return [_trimmed(sample, name) for sample in samples], padding
        if _same_answers(run, padding, probe, _overwritten(probe, name)):
            return samples, padding
    return samples, Padding()


def _trimmed(sample: Tensors, mask: str) -> Tensors:
    used = np.flatnonzero(sample[mask].any(axis=0))
    kept = slice(used[0], used[-1] + 1) if used.size else slice(None)
    return {name: x[:, kept] if x.shape[:2] == sample[mask].shape else x for name, x in sample.items()}


def _overwritten(sample: Tensors, mask: str) -> Tensors:
    """The sample with each padding token replaced by a real one."""
    real, changed = sample[mask] != 0, dict(sample)
    for name, x in sample.items():
        if name != mask and x.shape[:2] == real.shape:
            changed[name] = x.copy()
            changed[name][~real] = x[real][-1]
    return changed


def _same_answers(run: Run, padding: Padding, first: Tensors, second: Tensors) -> bool:
    try:
        expected, actual = padding.answers(run, (first, second))
    except InferenceError:
        return False
    return worst_error(compare([expected], [actual])) <= _TOLERANCE
