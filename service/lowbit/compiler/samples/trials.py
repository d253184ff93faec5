"""The samples on which rounding is fitted and judged, whether they are the user's or synthetic."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from lowbit.compiler.samples.padding import Padding
from lowbit.compiler.serialize import Run
from lowbit.compiler.verification.comparison import Meanings, compare
from lowbit.errors import InferenceError
from lowbit.report.data import OutputReport
from lowbit.runtime.batching import Tensors

_MOST_EXPECTED_BYTES = 1 << 28
_MEMORISED = 1.25
"""Altered samples count where their error is this many times that of the samples as they are."""


@dataclass(frozen=True)
class Answered:
    """Feeds with the source model's answers, which hold no padded positions."""

    feeds: Sequence[Tensors] = ()
    expected: Sequence[Tensors] = ()


def answer(run: Run, feeds: Iterable[Tensors], padding: Padding) -> Answered:
    """Leaves out feeds on which the model fails, and stops when the answers take too much memory."""
    kept, expected, size_bytes = [], [], 0
    for each in feeds:
        try:
            expected.append(padding.real_outputs(each, run(each)))
        except InferenceError:
            continue
        kept.append(each)
        size_bytes += sum(output.nbytes for output in expected[-1].values())
        if size_bytes > _MOST_EXPECTED_BYTES:
            break
    return Answered(kept, expected)


@dataclass(frozen=True)
class Trials:
    checking: Answered = Answered()
    """Errors are measured on these, and nothing is fitted to them."""
    fitting: Callable[[], Sequence[Tensors]] = tuple
    """Gives what rounding is fitted to. Synthetic samples are made only if they are needed."""
    ranking: Callable[[], Sequence[Tensors]] = tuple
    """Gives those that show how much each layer matters."""
    altered: Answered = Answered()
    """Mixtures of the user's checking samples, which the model cannot have been trained on."""
    padding: Padding = field(default_factory=Padding)
    meanings: Meanings = field(default_factory=dict)
    synthetic: str | None = None
    """What the samples are like, in words, unless they are the user's."""

    @property
    def is_real(self) -> bool:
        return bool(self.checking.feeds) and self.synthetic is None

    def compare(self, answered: Answered, run: Run) -> tuple[OutputReport, ...]:
        return compare(answered.expected, self.padding.answers(run, answered.feeds), self.meanings)

    def measure(self, run: Run) -> tuple[OutputReport, ...]:
        """Each output's figures against the source model's."""
        outputs = self.compare(self.checking, run)
        if not self.altered.feeds:
            return outputs
        return tuple(map(_allowing_for_training, outputs, self.compare(self.altered, run)))


def _allowing_for_training(output: OutputReport, altered: OutputReport) -> OutputReport:
    """A classifier is sure of its training samples, and errs far less on them than on new ones."""
    if output.agreement is None or output.relative_error is None or altered.relative_error is None:
        return output
    if altered.relative_error <= _MEMORISED * output.relative_error:
        return output
    return msgspec.structs.replace(
        output,
        relative_error=altered.relative_error,
        greatest_relative_error=np.max([output.greatest_relative_error, altered.relative_error]).item(),
        taken=", ".join(filter(None, [altered.taken, "on mixtures of the samples"])),
        least_agreement=min(output.least_agreement or 0.0, altered.agreement or 0.0),
    )
