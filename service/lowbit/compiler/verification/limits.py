"""What a user may demand of a model's outputs, and whether measurements show it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lowbit.compiler.verification.confidence import CONFIDENCE, trials_needed
from lowbit.errors import OptionError
from lowbit.report.data import OutputReport

_ALLOWED_EXCESS = 1.1
"""An error's upper bound may pass the limit by this factor."""
FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class Check:
    """One limit applied to one output."""

    option: str
    output: str
    excess: float
    """About how many times too large the error is. The limit is met at 1 or less."""
    finding: str


@dataclass(frozen=True)
class Limits:
    max_error: float | None = None
    min_agreement: float | None = None
    min_cosine: float | None = None

    @property
    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def wanted_samples(self) -> int:
        """How many to hold back for ``min_agreement``: enough that a few may disagree."""
        return 0 if self.min_agreement is None else 4 * trials_needed(self.min_agreement)

    def checks(self, outputs: Sequence[OutputReport]) -> Iterator[Check]:
        for each in outputs:
            if each.problem:
                yield from (Check(option, each.name, math.inf, each.problem) for option in self.given)
            if self.max_error is not None and each.relative_error is not None:
                greatest = each.greatest_relative_error or 0.0
                excess = _ratio(max(each.relative_error, greatest / _ALLOWED_EXCESS), self.max_error)
                finding = f"the error is {each.relative_error:.3g}, and may be as high as {greatest:.3g}"
                yield Check("max_error", each.name, excess, finding)
            if self.min_agreement is not None and each.least_agreement is not None:
                excess = _ratio(1 - each.least_agreement, 1 - self.min_agreement)
                finding = (
                    f"the agreement is {each.agreement:.2%}, and may be as low as {each.least_agreement:.2%}"
                )
                yield Check("min_agreement", each.name, excess, finding)
            if self.min_cosine is not None and each.least_cosine is not None:
                excess = math.sqrt(_ratio(1 - each.least_cosine, 1 - self.min_cosine))
                finding = f"the cosine is {each.cosine:.6f}, and may be as low as {each.least_cosine:.6f}"
                yield Check("min_cosine", each.name, excess, finding)

    def excess(self, outputs: Sequence[OutputReport]) -> float:
        return max((each.excess for each in self.checks(outputs)), default=0.0)

    def check_can_be_shown(self, outputs: Sequence[OutputReport], samples: int, held_back: bool) -> None:
        """Refuses a limit that applies to no output, or that these samples are too few to show.

        With ``held_back``, the samples are only a part of what the user gave.
        """
        applied = {each.option for each in self.checks(outputs)}
        unmeasured = [
            f"{each.name!r} cannot be measured, since {each.not_measured}"
            for each in outputs
            if each.not_measured
        ]
        for option in (each for each in self.given if each not in applied):
            why = f"{unmeasured[0]}; give samples on which it varies" if unmeasured else None
            raise OptionError(
                f"{option} applies to {_SUBJECTS[option]}, and {why or 'the model has none; leave it out'}."
            )
        needed = {"min_cosine": FEWEST_SAMPLES} if self.min_cosine is not None else {}
        counts = [each.compared for each in outputs if each.compared]
        if self.min_agreement is not None and counts:
            needed["min_agreement"] = math.ceil(trials_needed(self.min_agreement) * samples / min(counts))
        for option, count in needed.items():
            if samples < count:
                total = math.ceil(count * 4 / 3) if option == "min_agreement" else 4 * count
                advice = f"give at least {total} distinct samples, since some are used for calibration"
                raise OptionError(
                    f"{option} {self.given[option]:g} takes {count} samples to show with {CONFIDENCE:.0%}"
                    f" confidence, and there are {samples}{' held back' * held_back};"
                    f" {advice if held_back else 'give more'}, or lower it."
                )


_SUBJECTS = {
    "max_error": "float outputs",
    "min_agreement": "outputs that hold classes or scores",
    "min_cosine": "outputs that hold vectors",
}


def _ratio(value: float, limit: float) -> float:
    return value / limit if limit else math.inf if value else 0.0
