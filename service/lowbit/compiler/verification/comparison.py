"""Measures outputs against the source model's."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from lowbit.compiler.verification.channels import ChannelSums
from lowbit.compiler.verification.confidence import greatest_ratio, least_share
from lowbit.report.data import OutputReport

Meaning = Literal["vector", "logits", "score"]
"""What a float output's last axis holds: features, a score for each class, or a single score."""
Meanings = Mapping[str, Meaning]

_CLASS_WORDS = ("logit", "prob", "score", "class", "softmax")
_FEATURE_WORDS = ("embed", "hidden", "feature", "pool")
_MODERATE = 1e9
"""Within this factor of 1, float32 holds sums of squares, and is several times faster than float64."""
_FOLDS = 64
"""Samples are dealt into this many folds, whose spread gives the confidence bounds."""
_FEWEST_RANKED, _MOST_RANKED = 8, 2048
_LEAST_SPREAD = 1e-3
"""Values that differ by less than this share of their offset are taken to be equal."""
_NEGLIGIBLE_ERROR = 1e-6
_NOTABLY_WORSE = 1.05


def guess_meaning(name: str, shape: tuple[int, ...]) -> Meaning:
    if shape[-1:] in ((), (1,)):
        return "score"
    if any(word in name.lower() for word in _CLASS_WORDS):
        return "logits"
    has_features = len(shape) != 2 or any(word in name.lower() for word in _FEATURE_WORDS)
    return "vector" if has_features else "logits"


class _Tally:
    """One output's sums over the samples."""

    def __init__(self, name: str, meaning: Meaning | None) -> None:
        self.name, self.meaning = name, meaning
        self.problem: str | None = None
        self.samples = self.agreed = self.choices = 0
        self.first: np.ndarray | None = None
        self.varies = False
        self.largest_error, self.is_fraction = 0.0, True
        # For each fold: the squared error and size, the same without offsets, and the cosines' shortfall.
        self.whole, self.centred, self.turns = np.zeros((3, _FOLDS, 2))
        self.channels: list[ChannelSums] | None = None
        self.scores: list[np.ndarray] = []

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if expected.shape != actual.shape:
            self.problem = "its shape differs from the source model's"
        elif expected.size:
            self.first = expected if self.first is None else self.first
            self.varies = self.varies or not np.array_equal(expected, self.first)
            if expected.dtype.kind == "f":
                self._add_floats(np.atleast_1d(expected), np.atleast_1d(actual))
            else:
                self._count(expected == actual)
            self.samples += 1

    def _count(self, agreed: np.ndarray) -> None:
        self.agreed += int(np.sum(agreed))
        self.choices += np.size(agreed)

    def _add_floats(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if self.meaning is None or (
            self.meaning == "logits" and not self.samples and expected.shape[-1] == 1
        ):
            self.meaning = guess_meaning(self.name, expected.shape)
        if (comparable := _comparable(expected, actual)) is None:
            self.problem = "it has NaN or infinity in other places than the source model's"
            return
        (want, got, counted), fold = comparable, self.samples % _FOLDS
        difference = got - want
        sizes, got_sizes, errors = _dots(want), _dots(got), _dots(difference)
        if not np.isfinite(sizes + got_sizes).all():
            self.problem = "its values are too large to compare"
            return
        self.whole[fold] += errors.sum(), sizes.sum()
        self.largest_error = max(self.largest_error, float(difference.max()), -float(difference.min()))
        self.is_fraction = self.is_fraction and want.min() >= 0 and want.max() <= 1
        self._add_channels(fold, want, difference)
        if self.meaning == "score":
            if sum(map(len, self.scores)) < _MOST_RANKED:
                self.scores.append(np.stack([want.ravel(), got.ravel()], axis=1)[:_MOST_RANKED])
            return
        self.turns[fold] += _turns(sizes, got_sizes, errors).sum(), sizes.size
        if self.meaning == "logits" and want.shape[-1] > 1:
            self._count(expected.argmax(-1) == actual.argmax(-1))
            offsets = (
                np.square(x.sum(-1, dtype=np.float64)) / np.maximum(counted, 1) for x in (difference, want)
            )
            self.centred[fold] += errors.sum() - next(offsets).sum(), sizes.sum() - next(offsets).sum()

    def _add_channels(self, fold: int, want: np.ndarray, difference: np.ndarray) -> None:
        """Channels lie along axis 1 or the last axis, and their number is the same in every sample."""
        if self.channels is None:
            axes = sorted({1, want.ndim - 1}) if want.ndim > 1 else []
            self.channels = [ChannelSums(axis, want.shape[axis]) for axis in axes if want.shape[axis] > 1]
        self.channels = [x for x in self.channels if want.shape[x.axis : x.axis + 1] == (x.count,)]
        for each in self.channels:
            each.add(fold, want, difference)

    def _views(self) -> Iterator[tuple[str, np.ndarray]]:
        """Other ways to take the relative error, each with its squared errors and sizes as (folds, 2)."""
        centred, energy = self.centred[: self.samples].clip(0), self.whole[:, 1].sum()
        if sum(map(len, self.scores)) >= _FEWEST_RANKED:
            want, got = np.concatenate(self.scores).astype(np.float64).T
            centred = np.square([got - want - np.mean(got - want), want - want.mean()]).T
            energy = np.square(want).sum()
        if centred[:, 1].sum() > _LEAST_SPREAD**2 * energy:
            yield "after subtracting the mean", centred
        if not self.is_fraction:  # Probabilities share one unit, and the small ones matter little.
            for each in self.channels or ():
                yield from each.small_groups()

    def _agreement(self) -> dict[str, Any]:
        agreed, count = float(self.agreed), self.choices
        if self.scores:
            want, got = (np.sign(x[:, None] - x) for x in np.concatenate(self.scores)[:_MOST_RANKED].T)
            if len(want) >= _FEWEST_RANKED and want.any():
                agreed, count = len(want) * float(np.mean(want[want != 0] == got[want != 0])), len(want)
        if not count:
            return {}
        return {"agreement": agreed / count, "compared": count, "least_agreement": least_share(agreed, count)}

    def report(self) -> OutputReport:
        error, energy = self.whole.sum(axis=0)
        if error and not energy:
            self.problem = "it should be all zeros, as the source model's is"
        if self.problem:
            return OutputReport(self.name, problem=self.problem)
        if self.first is None:
            return OutputReport(self.name, not_measured="it was empty for every input")
        is_constant = not self.varies and (self.samples > 1 or (self.first.dtype.kind == "f" and not energy))
        if is_constant and error <= _NEGLIGIBLE_ERROR**2 * energy and self.agreed == self.choices:
            return OutputReport(self.name, not_measured="it was the same for every input")
        if not energy:
            return OutputReport(self.name, **self._agreement())
        where, sums = None, self.whole[: self.samples]
        for words, other in self._views():
            if _root_ratio(other) > _NOTABLY_WORSE * _root_ratio(sums):
                where, sums = words, other
        turns = self.turns[: self.samples]
        return OutputReport(
            self.name,
            relative_error=_root_ratio(sums),
            greatest_relative_error=math.sqrt(greatest_ratio(*sums.T)),
            taken=where,
            whole_error=_root_ratio(self.whole),
            cosine=1 - _root_ratio(turns) ** 2 if turns.any() else None,
            least_cosine=max(-1.0, 1 - greatest_ratio(*turns.T)) if turns.any() else None,
            largest_error=self.largest_error,
            **self._agreement(),
        )


def _comparable(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any] | None:
    """Both arrays in a type that holds their squares, with NaN and infinity zeroed; None if those differ.

    Also how many values of each vector remain.
    """
    peaks = [float(np.maximum(each.max(), -each.min())) for each in (expected, actual)]
    if expected.dtype == np.float32 and all(1 / _MODERATE < peak < _MODERATE for peak in peaks):
        return expected, actual, expected.shape[-1]
    # Masked scores are near the lowest float, and would drown every real error.
    ordinary = np.abs(expected) < np.finfo(expected.dtype).max / 4
    with np.errstate(all="ignore"):
        special_match = np.allclose(actual[~ordinary], expected[~ordinary], rtol=0.5, equal_nan=True)
    want, got = (np.where(ordinary, each, 0).astype(np.float64) for each in (expected, actual))
    return (want, got, ordinary.sum(axis=-1)) if special_match and np.isfinite(got).all() else None


def _dots(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.vecdot(vectors, vectors), np.float64)


def _turns(sizes: np.ndarray, got_sizes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """1 minus each cosine, computed from the difference, which stays precise where a cosine is nearly 1."""
    norms = np.sqrt(sizes) * np.sqrt(got_sizes)
    turns = (errors - np.square(np.sqrt(sizes) - np.sqrt(got_sizes))).clip(0) / 2
    return np.asarray(np.where(norms > 0, turns / np.where(norms > 0, norms, 1), errors != 0))


def _root_ratio(sums: np.ndarray) -> float:
    numerator, denominator = sums.sum(axis=0)
    return math.sqrt(numerator / denominator)


def compare(
    expected: Iterable[Mapping[str, np.ndarray]],
    actual: Iterable[Mapping[str, np.ndarray]],
    meanings: Meanings | None = None,
) -> tuple[OutputReport, ...]:
    """An output without a stated meaning is given one from its name and shape."""
    tallies: dict[str, _Tally] = {}
    for want, got in zip(expected, actual, strict=True):
        for name, value in want.items():
            if name not in tallies:
                tallies[name] = _Tally(name, (meanings or {}).get(name))
            tallies[name].add(value, got[name])
    return tuple(tally.report() for tally in tallies.values())


def worst_error(outputs: Iterable[OutputReport]) -> float:
    """The largest relative error of any whole float output; infinite if one could not be compared.

    This is for tests of equality, in which the report's stricter figure would magnify float rounding.
    """
    return max((math.inf if each.problem else each.whole_error or 0.0 for each in outputs), default=0.0)
