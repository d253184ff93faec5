"""For --activations fp8: a format and a scale for each tensor that is rounded."""

import numpy as np

from lowbit.compiler.graph import operand
from lowbit.compiler.job import Job
from lowbit.compiler.lowering.activations import Fp8Scale, rounded_operands
from lowbit.compiler.quantization.calibration.taps import can_watch, watch
from lowbit.errors import InvalidInputError
from lowbit.formats.casts.scale import select_scale

_SAMPLED_VALUES = 1 << 16
_HEADROOM = 2.0
"""Other inputs will pass the largest value seen, and saturating costs far more than one bit of range."""


def choose_activation_scales(job: Job) -> dict[str, Fp8Scale]:
    operands = (operand(*each) for each in rounded_operands(job.model, job.layers, job.options))
    peaks = {value.name or "": 0.0 for value in operands if can_watch(job.model, value)}
    if not peaks:
        return {}
    sampled: dict[str, list[np.ndarray]] = {name: [] for name in peaks}
    rng, share = np.random.default_rng(0), -(-_SAMPLED_VALUES // len(job.fitting_feeds))
    for index, values in enumerate(watch(job, peaks, job.fitting_feeds)):
        job.progress("Choosing activation scales", index / len(job.fitting_feeds))
        for name, x in values.items():
            if (finite := x[np.isfinite(x)]).size:
                peaks[name] = max(peaks[name], float(np.abs(finite).max()))
                sampled[name].append(rng.choice(finite, share))
    return {name: _choose(job, name, sampled[name], peak) for name, peak in peaks.items() if peak}


def _choose(job: Job, name: str, sampled: list[np.ndarray], peak: float) -> Fp8Scale:
    # Every format holds a power of two exactly, so this limits the scale without favouring a format.
    limit = 2.0 ** np.ceil(np.log2(peak * _HEADROOM) - 0.5)
    try:
        choice = select_scale(np.concatenate([*sampled, [limit]]), job.options.fp8_format)
    except InvalidInputError as error:
        raise InvalidInputError(
            f"The activation {name!r} reaches {peak:g}, beyond fp8 at any scale; --keep its reader."
        ) from error
    return choice.format, choice.log2_scale
