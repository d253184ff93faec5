"""Measures outputs against the source model's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from lowbit.bundle.report import OutputReport

_SCORE_WORDS = ("logit", "prob", "score", "class")
_FEATURE_WORDS = ("embed", "hidden", "feature", "pool")


def _holds_scores(name: str, rank: int) -> bool:
    """Whether the largest value along the last axis is likely to mean something."""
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
        # Masked scores are near the lowest float, and would drown every real error.
        ordinary = np.abs(expected) < np.finfo(expected.dtype).max / 4
        with np.errstate(all="ignore"):
            special_match = np.allclose(actual[~ordinary], expected[~ordinary], rtol=0.5, equal_nan=True)
            want, got = (np.where(ordinary, each, 0).astype(np.float64) for each in (expected, actual))
            want_energy, got_energy = np.einsum("ij,ij->i", want, want), np.einsum("ij,ij->i", got, got)
        if not (special_match and np.isfinite(got_energy).all() and np.isfinite(want_energy).all()):
            self.problem = "it has NaN or infinity in other places than the source model's"
            return
        norms = np.sqrt(want_energy) * np.sqrt(got_energy)
        dots = np.einsum("ij,ij->i", want, got)
        self.cosines += float(
            np.where(norms > 0, dots / np.where(norms > 0, norms, 1), want_energy == got_energy).sum()
        )
        self.vectors += len(want)
        got -= want
        self.error_energy += float(np.einsum("ij,ij->", got, got))
        self.energy += float(want_energy.sum())
        self.largest_error = max(self.largest_error, float(np.abs(got).max()))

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
