"""Runs the passes. One that fails on this model, or changes its answers, is dropped with a note."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir

from lowbit.compiler.frontend.interface import tensor_specs
from lowbit.compiler.graph import is_op, nodes
from lowbit.compiler.job import Job
from lowbit.compiler.passes import Pass, chosen_passes, normal_form
from lowbit.compiler.verification.comparison import compare, worst_error
from lowbit.errors import ModelError

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 5e-3
_CHECKED_FEEDS = 2
_RANDOM_OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def optimize(job: Job) -> None:
    passes = chosen_passes(job.options)
    if _is_random(job.model):
        job.notes.append("The model draws random numbers, so its measured error may be mostly their noise.")
    with _quiet():
        try:
            job.model = _apply(job, passes)
            job.passes = [each.name for each in passes]
        except Exception:  # The passes run other projects' code, which can raise anything.
            for each in passes:
                try:
                    job.model = _apply(job, [each])
                    job.passes.append(each.name)
                except Exception as error:
                    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
                    job.notes.append(f"The pass {each.name} was skipped: {cause}.")
    narrowed = {spec.name: spec.dtype for spec in tensor_specs(job.model.graph.inputs, "input")}
    job.inputs = tuple(type(spec)(spec.name, narrowed[spec.name], spec.shape) for spec in job.inputs)


def _apply(job: Job, passes: Sequence[Pass]) -> ir.Model:
    model = job.model.clone()
    for index, each in enumerate(passes):
        job.progress(f"Running {each.name}", index / len(passes))
        each.run(model)
        normal_form.run(model)
    _restore_names(job.model, model)
    for before, after in (
        (job.model.graph.inputs, model.graph.inputs),
        (job.model.graph.outputs, model.graph.outputs),
    ):
        if [value.name for value in before] != [value.name for value in after]:
            raise ModelError("it renamed an input or output")
    if not _is_random(model) and _answers_differ(job, model):
        raise ModelError("it changed the model's answers")
    return model


def _is_random(model: ir.Model) -> bool:
    return any(is_op(node, *_RANDOM_OPERATORS) for node in nodes(model))


def _answers_differ(job: Job, model: ir.Model) -> bool:
    outputs = compare(job.expected[:_CHECKED_FEEDS], job.answers(model, job.checking_feeds[:_CHECKED_FEEDS]))
    has_halves = any(value.dtype == ir.DataType.FLOAT16 for node in model.graph for value in node.outputs)
    inexact = any(each.relative_error is None and each.agreement not in (None, 1) for each in outputs)
    return inexact or worst_error(outputs) > (_HALF_TOLERANCE if has_halves else _TOLERANCE)


def _restore_names(source: ir.Model, model: ir.Model) -> None:
    """A layer that a pass rebuilt, as in merging a Conv and its normalisation, keeps its name for --keep."""

    def layers(each: ir.Model) -> dict[tuple[str | None, ...], ir.Node]:
        found = (node for node in nodes(each) if is_op(node, "Conv", "Gather", "Gemm", "MatMul"))
        return {tuple(value.name if value else None for value in node.inputs[:2]): node for node in found}

    before, taken = layers(source), {node.name for node in nodes(model)}
    for operands, node in layers(model).items():
        if operands in before and before[operands].name not in taken:
            node.name = before[operands].name


@contextmanager
def _quiet() -> Iterator[None]:
    """The libraries log tracebacks for what they then recover from, or what we report ourselves."""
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
