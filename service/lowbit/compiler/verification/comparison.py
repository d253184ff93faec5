"""Measures outputs against the source model's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from lowbit.report.data import OutputReport

_SCORE_WORDS = ("logit", "prob", "score", "class")
_FEATURE_WORDS = ("embed", "hidden", "feature", "pool")
_MODERATE = 1e9
"""Within this factor of 1, float32 holds sums of squares, and is several times faster than float64."""


def _holds_scores(name: str, rank: int) -> bool:
    """Whether an output is likely to hold class scores, so that its argmax means something."""
    if any(word in name for word in _SCORE_WORDS):
        return True
    return rank == 2 and not any(word in name for word in _FEATURE_WORDS)


@dataclass
class _Tally:
    error_energy: float = 0.0
    energy: float = 0.0
    largest_error: float = 0.0
    cosines: float = 0.0
    vectors: int = 0
    agreed: int = 0
    choices: int = 0
    is_float: bool = False
    problem: str | None = None

    def add(self, name: str, expected: np.ndarray, actual: np.ndarray) -> None:
        self.is_float = expected.dtype.kind == "f"
        if expected.shape != actual.shape:
            self.problem = "its shape differs from the source model's"
        elif not self.is_float:
            self._count(expected == actual)
        elif expected.size:
            width = expected.shape[-1] if expected.ndim else 1
            self._add_vectors(expected.reshape(-1, width), actual.reshape(-1, width))
            if width > 1 and _holds_scores(name.lower(), expected.ndim):
                self._count(expected.argmax(-1) == actual.argmax(-1))

    def _count(self, agreed: np.ndarray) -> None:
        self.agreed += int(np.sum(agreed))
        self.choices += np.size(agreed)

    def _add_vectors(self, expected: np.ndarray, actual: np.ndarray) -> None:
        pair = _comparable(expected, actual)
        if pair is None:
            self.problem = "it has NaN or infinity in other places than the source model's"
            return
        want, got = pair
        want_energy, got_energy, difference = _dots(want, want), _dots(got, got), got - want
        if not np.isfinite(want_energy + got_energy).all():
            self.problem = "its values are too large to compare"
            return
        norms, errors = np.sqrt(want_energy) * np.sqrt(got_energy), _dots(difference, difference)
        # Computed from the difference, which stays precise where a cosine is nearly 1.
        turns = (errors - np.square(np.sqrt(want_energy) - np.sqrt(got_energy))).clip(0) / 2
        cosines = np.where(norms > 0, 1 - turns / np.where(norms > 0, norms, 1), errors == 0)
        self.cosines += float(cosines.sum())
        self.vectors += len(want)
        self.error_energy += float(errors.sum())
        self.energy += float(want_energy.sum())
        self.largest_error = max(self.largest_error, float(difference.max()), -float(difference.min()))

    def report(self, name: str) -> OutputReport:
        if self.error_energy and not self.energy:
            self.problem = "the source model's is all zeros, and it is not"
        if self.problem:
            return OutputReport(name, problem=self.problem)
        agreement = self.agreed / self.choices if self.choices else None
        if not self.is_float:
            return OutputReport(name, agreement=agreement)
        return OutputReport(
            name,
            relative_error=math.sqrt(self.error_energy / self.energy) if self.energy else 0.0,
            cosine=min(1.0, self.cosines / self.vectors) if self.vectors else 1.0,
            largest_error=self.largest_error,
            agreement=agreement,
        )


def _comparable(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Both arrays in a type that holds their squares, with NaN and infinity zeroed; None if those differ."""
    peaks = [float(np.maximum(each.max(), -each.min())) for each in (expected, actual)]
    if expected.dtype == np.float32 and all(1 / _MODERATE < peak < _MODERATE for peak in peaks):
        return expected, actual
    # Masked scores are near the lowest float, and would drown every real error.
    ordinary = np.abs(expected) < np.finfo(expected.dtype).max / 4
    with np.errstate(all="ignore"):
        special_match = np.allclose(actual[~ordinary], expected[~ordinary], rtol=0.5, equal_nan=True)
    want, got = (np.where(ordinary, each, 0).astype(np.float64) for each in (expected, actual))
    return (want, got) if special_match and np.isfinite(got).all() else None


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.vecdot(first, second), np.float64)


def energies(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """The squared error and the squared size of one float output, as the report counts them."""
    tally = _Tally()
    tally.add("", expected, actual)
    return math.inf if tally.problem else tally.error_energy, tally.energy


def compare(
    expected: Iterable[Mapping[str, np.ndarray]], actual: Iterable[Mapping[str, np.ndarray]]
) -> tuple[OutputReport, ...]:
    tallies: dict[str, _Tally] = {}
    for want, got in zip(expected, actual, strict=True):
        for name, value in want.items():
            tallies.setdefault(name, _Tally()).add(name, value, got[name])
    return tuple(tally.report(name) for name, tally in tallies.items())


def worst_error(outputs: Iterable[OutputReport]) -> float:
    """The largest relative error of any float output; infinite if one could not be compared."""
    return max((math.inf if each.problem else each.relative_error or 0.0 for each in outputs), default=0.0)
