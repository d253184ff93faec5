"""The compiler's stages, in order. Each takes the results of earlier ones and returns its own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from lowbit.bundle.files import check_replaceable, user_path
from lowbit.compiler import Progress
from lowbit.compiler.budget.judge import Judge
from lowbit.compiler.budget.limits import check_limits_can_be_shown, limits_of
from lowbit.compiler.budget.stages import refine
from lowbit.compiler.frontend.importers import read_source
from lowbit.compiler.frontend.model import FloatModel, prepare
from lowbit.compiler.frontend.source import SourceLike
from lowbit.compiler.options import NO_CALIBRATION, Options
from lowbit.compiler.output import measure_and_write
from lowbit.compiler.passes import chosen_passes
from lowbit.compiler.passes.optimize import optimize
from lowbit.compiler.quantization.plan import Preset, quantize
from lowbit.compiler.samples.calibration_data import CalibrationData
from lowbit.compiler.samples.reference import run_source
from lowbit.compiler.synthesis.trials import Hints, choose_trials
from lowbit.errors import InvalidInputError, OptionError
from lowbit.report.data import Report


def compile(
    source: SourceLike,
    output: str | os.PathLike[str],
    *,
    calibration: CalibrationData | None = None,
    **options: Any,
) -> Report:
    """Compiles a model into a bundle at ``output``, and reports what that cost and saved.

    ``source`` is a text or image model, as ``hf://OWNER/REPO`` or a folder in the hub's layout; or an ONNX
    model, as a path, ``hf://OWNER/REPO/PATH.onnx`` or an ``onnx.ModelProto``, which is not changed.

    Each keyword is the option of ``lowbit compile`` with that name; ``passes`` is ``--pass``. An option
    that can be repeated takes one string or a list, and ``variable`` and ``input_shape`` also take a dict.
    """
    if not isinstance(output, str | os.PathLike):
        raise InvalidInputError(f"output is a {type(output).__name__}; pass the bundle's path.")
    return CompileRequest.of(source, calibration, **options).compile(user_path(output))


@dataclass(frozen=True)
class CompileRequest:
    source: SourceLike
    options: Options
    calibration: CalibrationData | None = None
    presets: Mapping[str, Preset] = field(default_factory=dict)
    hints: Hints = field(default_factory=Hints)

    @classmethod
    def of(cls, source: SourceLike, calibration: CalibrationData | None, **options: Any) -> "CompileRequest":
        """``calibration`` is data, or the word that turns calibration off."""
        if isinstance(calibration, str) and calibration == NO_CALIBRATION:
            return cls(source, Options(calibration=calibration, **options))
        return cls(source, Options(**options), calibration)

    def compile(self, output: Path, progress: Progress = lambda step, fraction: None) -> Report:
        # NumPy's products round differently for each number of threads, which would change the digest.
        with threadpool_limits(1, "blas"):
            return self._compile(output, progress)

    def _compile(self, output: Path, progress: Progress) -> Report:
        options, passes = self.options, chosen_passes(self.options)
        if options.limits and self.calibration is None:
            raise OptionError(
                f"{next(iter(options.limits))} needs calibration data, on which to measure the error;"
                " pass --calibration DATA.npz."
            )
        if options.calibration and self.calibration is not None:
            raise OptionError(f"calibration is {NO_CALIBRATION!r}, but data was given too; drop one.")
        _check_output(output)
        progress("Reading the model", 0.0)
        model = self._read(output)
        options = options.for_a_task() if model.task else options
        progress("Running the source model", 0.0)
        reference = run_source(
            model, self.calibration, bool(options.limits), limits_of(options).wanted_samples
        )
        trials = choose_trials(model, reference, self.hints)
        if options.limits:
            check_limits_can_be_shown(trials, options)
        progress("Optimising the graph", 0.0)
        model = optimize(model, reference, passes, progress)
        progress("Compressing weights", 0.0)
        plan = quantize(model, trials, options, self.presets, progress)
        plan = refine(Judge(model, trials, options), plan, progress)
        return measure_and_write(output, model, reference, trials, plan, options, progress)

    def _read(self, output: Path) -> FloatModel:
        source = read_source(self.source, self.options.task, self.options.pooling)
        inputs = dict.fromkeys(source.paths, "the source model")
        if isinstance(self.calibration, str | os.PathLike):
            inputs[user_path(self.calibration)] = "the calibration data"
        check_replaceable(output, inputs)
        return prepare(source, self.options.input_shape, self.options.variable)


def _check_output(output: Path) -> None:
    """Refuses a path that cannot be written, before minutes of work are spent."""
    if output.is_dir():
        raise InvalidInputError(f"{output} is a folder; name the bundle's file, such as model.lowbit.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInputError(f"Cannot make the folder {output.parent}: {error.strerror}.") from error
    if not os.access(output.parent, os.W_OK):
        raise InvalidInputError(f"The folder {output.parent} is not writable; choose another.")
