"""Measures plans through the kernels that will run them."""

from dataclasses import dataclass
from typing import NamedTuple

from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.lowering import load_lowered, lower
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.samples.trials import Trials
from lowbit.errors import InferenceError
from lowbit.report.data import OutputReport


class Measured(NamedTuple):
    plan: Plan
    outputs: tuple[OutputReport, ...]

    @property
    def error(self) -> float:
        return largest_error(self.outputs)


def largest_error(outputs: tuple[OutputReport, ...]) -> float:
    """The worst output's relative error, as the report takes it."""
    return max((float("inf") if x.problem else x.relative_error or 0.0 for x in outputs), default=0.0)


@dataclass(frozen=True)
class Judge:
    model: FloatModel
    trials: Trials
    options: Options
    cut: FloatModel | None = None
    """The model with other outputs, if those are what the trials expect."""

    @property
    def judged(self) -> FloatModel:
        return self.cut or self.model

    def measure(self, plan: Plan) -> Measured:
        try:
            return Measured(
                plan, self.trials.measure(load_lowered(lower(self.judged, plan, self.options), plan))
            )
        except InferenceError as error:
            names = (each.name or "" for each in self.judged.ir.graph.outputs)
            return Measured(plan, tuple(OutputReport(name, problem=str(error)) for name in names))
