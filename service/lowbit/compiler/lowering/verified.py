"""Lowers a model, and checks the result against the source at several input sizes.

Compression is expected to change the answers, so a large error proves no fault. The judge is the plain form:
the same weights, with none of our fusions and none of ONNX Runtime's. If that is far closer to the source,
the bundle goes without the rewrites that are to blame.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowbit.compiler.frontend.model import FloatModel, rounding_tolerance, unoptimized
from lowbit.compiler.lowering import load_lowered, lower
from lowbit.compiler.lowering.compact import compact
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.serialize import Run
from lowbit.compiler.verification.probes import Probe, deviations

_LOSSY_TOLERANCE = 1e-2
_NOTABLE_ERROR = 0.1
_FAR = 4
"""One error is far above another if it is this many times as large."""
_USUAL_GAIN = 10
"""An output's error is seldom more than this many times that of the worst weight."""


@dataclass(frozen=True)
class Lowered:
    model: ir.Model
    run: Run
    errors: list[float]
    """At each probe."""


def lower_verified(
    source: FloatModel, plan: Plan, options: Options, probes: Sequence[Probe]
) -> tuple[Lowered, list[str]]:
    """The graph for the bundle, and notes for its report."""
    rounding = max((stored.relative_error for stored in plan.weights.values()), default=0.0)
    is_lossy = bool(rounding or options.activations)
    tolerance = max(_FAR * rounding_tolerance(source.ir), _LOSSY_TOLERANCE * is_lossy)

    def attempt(fuses: bool, optimizes: bool) -> Lowered:
        model = lower(source, plan, options, fuses)
        model = model if optimizes else unoptimized(model)
        compact(model, source.source_bytes)
        run = load_lowered(model, plan)
        return Lowered(model, run, deviations(run, probes, floats_only=is_lossy))

    best = attempt(fuses=True, optimizes=True)
    errors = best.errors or [0.0]
    if max(errors) <= max(tolerance, min(_USUAL_GAIN * rounding, _FAR * errors[0])):
        return best, []

    plain = attempt(fuses=False, optimizes=False)
    limit = max([tolerance, *(_FAR * error for error in plain.errors if math.isfinite(error))])

    def failures(lowered: Lowered) -> list[Probe]:
        pairs = zip(probes, lowered.errors, plain.errors, strict=True)
        return [probe for probe, error, least in pairs if error > limit and math.isfinite(least)]

    if not (failed := failures(best)):
        return best, _note_on_sizes(probes, best.errors)
    note = "The bundle runs without {}, which changed its answers for inputs {}. This makes it slower."
    for fuses, culprit in ((False, "lowbit's fusions"), (True, "ONNX Runtime's optimizer")):
        if not failures(best := attempt(fuses, optimizes=not fuses)):
            return best, [note.format(culprit, failed[0])]
    return plain, [note.format("lowbit's fusions and ONNX Runtime's optimizer", failed[0])]


def _note_on_sizes(probes: Sequence[Probe], errors: list[float]) -> list[str]:
    worst = max(errors)
    if worst <= max(_NOTABLE_ERROR, _USUAL_GAIN * errors[0]):
        return []
    effect = (
        f"has an error of {worst:.2g}" if math.isfinite(worst) else "fails, or gives another shape or NaN"
    )
    return [f"For synthetic inputs {probes[errors.index(worst)]}, the compressed model {effect}."]
