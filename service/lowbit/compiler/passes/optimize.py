"""Runs the passes. One that fails on this model, or changes its answers, is dropped with a note."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from lowbit.compiler import Progress, normal_form
from lowbit.compiler.frontend.interface import tensor_specs
from lowbit.compiler.frontend.model import FloatModel, rounding_tolerance
from lowbit.compiler.graph import is_random, nodes
from lowbit.compiler.passes import Pass
from lowbit.compiler.samples.reference import Reference
from lowbit.compiler.verification.probes import Probe, borne_out, deviations
from lowbit.errors import ModelError


def optimize(
    source: FloatModel, reference: Reference, passes: Sequence[Pass], progress: Progress
) -> FloatModel:
    model, applied, notes, probes = source, [], [], reference.probes
    if any(map(is_random, nodes(model.ir))):
        notes.append(
            "The model draws random numbers. Its error was measured with the same draws on both sides."
        )
    with _quiet():
        try:
            model, applied = _apply(model, probes, passes, progress), [each.name for each in passes]
        except Exception:  # The passes run other projects' code, which can raise anything.
            for each in passes:
                try:
                    model = _apply(model, probes, [each], progress)
                    applied.append(each.name)
                except Exception as error:
                    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
                    notes.append(f"The pass {each.name} was skipped: {cause}.")
    narrowed = {spec.name: spec.dtype for spec in tensor_specs(model.ir.graph.inputs, "input")}
    inputs = tuple(type(spec)(spec.name, narrowed[spec.name], spec.shape) for spec in model.inputs)
    outputs = tuple(borne_out(spec, probes) for spec in model.outputs)
    return replace(model, inputs=inputs, outputs=outputs, passes=tuple(applied), notes=tuple(notes))


def _apply(
    source: FloatModel, probes: Sequence[Probe], passes: Sequence[Pass], progress: Progress
) -> FloatModel:
    model = replace(source, ir=source.ir.clone())
    for index, each in enumerate(passes):
        progress(f"Running {each.name}", index / len(passes))
        each.run(model.ir)
        normal_form.run(model.ir)
    if _interface(source.ir) != _interface(model.ir):
        raise ModelError("it renamed an input or output")
    tolerance = rounding_tolerance(source.ir)
    for probe, error in zip(probes, deviations(model.load(), probes), strict=True):
        if error > tolerance:
            raise ModelError(f"it changed the model's answers for inputs {probe}")
    return model


def _interface(model: ir.Model) -> list[list[str | None]]:
    return [[value.name for value in values] for values in (model.graph.inputs, model.graph.outputs)]


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences onnx-ir, which logs errors that it recovers from or that we report ourselves."""
    logger = logging.getLogger("onnx_ir")
    level = logger.level
    try:
        logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
