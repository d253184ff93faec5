"""Runs the passes. One that fails on this model, or changes its answers, is dropped with a note."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from lowbit.compiler import Progress, normal_form
from lowbit.compiler.frontend.interface import tensor_specs
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import is_op, nodes
from lowbit.compiler.passes import Pass
from lowbit.compiler.samples.reference import Reference
from lowbit.compiler.serialize import Run, load
from lowbit.compiler.verification.comparison import compare, worst_error
from lowbit.errors import ModelError

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 5e-3
_CHECKED_FEEDS = 2


def optimize(
    source: FloatModel, reference: Reference, passes: Sequence[Pass], progress: Progress
) -> FloatModel:
    model, applied, notes = source, [], []
    if _is_random(model.ir):
        notes.append("The model draws random numbers, so its measured error may be mostly their noise.")
    with _quiet():
        try:
            model, applied = _apply(model, reference, passes, progress), [each.name for each in passes]
        except Exception:  # The passes run other projects' code, which can raise anything.
            for each in passes:
                try:
                    model = _apply(model, reference, [each], progress)
                    applied.append(each.name)
                except Exception as error:
                    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
                    notes.append(f"The pass {each.name} was skipped: {cause}.")
    narrowed = {spec.name: spec.dtype for spec in tensor_specs(model.ir.graph.inputs, "input")}
    inputs = tuple(type(spec)(spec.name, narrowed[spec.name], spec.shape) for spec in model.inputs)
    return replace(model, inputs=inputs, passes=tuple(applied), notes=tuple(notes))


def _apply(
    source: FloatModel, reference: Reference, passes: Sequence[Pass], progress: Progress
) -> FloatModel:
    model = source.ir.clone()
    for index, each in enumerate(passes):
        progress(f"Running {each.name}", index / len(passes))
        each.run(model)
        normal_form.run(model)
    _restore_names(source.ir, model)
    if _interface(source.ir) != _interface(model):
        raise ModelError("it renamed an input or output")
    if not _is_random(model) and _answers_differ(model, load(model, source.variables), reference):
        raise ModelError("it changed the model's answers")
    return replace(source, ir=model)


def _interface(model: ir.Model) -> list[list[str | None]]:
    return [[value.name for value in values] for values in (model.graph.inputs, model.graph.outputs)]


def _is_random(model: ir.Model) -> bool:
    operators = (node.op_type for node in nodes(model) if is_op(node, node.op_type))
    return any(name.startswith("Random") or name in ("Bernoulli", "Multinomial") for name in operators)


def _answers_differ(model: ir.Model, run: Run, reference: Reference) -> bool:
    outputs = compare(reference.expected[:_CHECKED_FEEDS], map(run, reference.checking[:_CHECKED_FEEDS]))
    has_halves = any(value.dtype == ir.DataType.FLOAT16 for node in model.graph for value in node.outputs)
    inexact = any(each.relative_error is None and each.agreement not in (None, 1) for each in outputs)
    return inexact or worst_error(outputs) > (_HALF_TOLERANCE if has_halves else _TOLERANCE)


def _restore_names(source: ir.Model, model: ir.Model) -> None:
    """Gives a layer that a pass rebuilt, such as a Conv merged with its norm, its old name for --keep."""

    def layers(each: ir.Model) -> dict[tuple[str | None, ...], ir.Node]:
        found = (node for node in nodes(each) if is_op(node, "Conv", "Gather", "Gemm", "MatMul"))
        return {tuple(value.name if value else None for value in node.inputs[:2]): node for node in found}

    before, taken = layers(source), {node.name for node in nodes(model)}
    for operands, node in layers(model).items():
        if operands in before and before[operands].name not in taken:
            node.name = before[operands].name


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the ONNX libraries, which log errors that they recover from or that we report ourselves."""
    loggers = [logging.getLogger(name) for name in ("onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
