"""The uncompressed model, in the form that every later stage takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lowbit.bundle.manifest import TensorSpec
from lowbit.compiler import normal_form
from lowbit.compiler.frontend import interface
from lowbit.compiler.frontend.saturation import avoid_saturation
from lowbit.compiler.frontend.shapes import forget_shapes, infer_shapes
from lowbit.compiler.frontend.source import Source, as_model_error
from lowbit.compiler.graph import nodes
from lowbit.compiler.serialize import Run, load
from lowbit.runtime.batching import Tensors
from lowbit.runtime.graph import NO_OPTIMIZER
from lowbit.tasks.model import Task

_TOLERANCE, _HALF_TOLERANCE, _QUANTIZED_TOLERANCE = 3e-4, 5e-3, 7.5e-2
"""In a quantized model, one value that rounds the other way can move the answer by several per cent."""


@dataclass(frozen=True)
class FloatModel:
    ir: ir.Model
    """Stages do not change it; they edit a clone."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variables: Tensors
    """The source's value for each variable, which the graph takes as a further input."""
    source_bytes: int
    passes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    task: Task | None = None

    def load(self) -> Run:
        """Runs each operator as it is written, which makes this the reference for every comparison."""
        with as_model_error():
            model = unoptimized(self.ir)
            forget_shapes(model)
            return load(model, self.variables)


def unoptimized(model: ir.Model) -> ir.Model:
    """A copy that ONNX Runtime will run without rewriting it."""
    model = model.clone()
    model.metadata_props[NO_OPTIMIZER] = "1"
    if avoid_saturation(model, is_optimized=False):
        normal_form.tidy(model)
    return model


def rounding_tolerance(model: ir.Model) -> float:
    """How far two correct forms of a model may differ, which depends on the narrowest type that it uses."""
    if any("Quantize" in node.op_type for node in nodes(model)):
        return _QUANTIZED_TOLERANCE
    has_halves = any(value.dtype == ir.DataType.FLOAT16 for node in nodes(model) for value in node.outputs)
    return _HALF_TOLERANCE if has_halves else _TOLERANCE


def prepare(source: Source, shapes: Mapping[str, tuple[int, ...]], variables: Iterable[str]) -> FloatModel:
    """Puts the source's graph into normal form, and applies --input-shape and --variable."""
    model = source.model
    with as_model_error():
        normal_form.run(model)
    interface.fix_input_shapes(model, shapes)
    inputs = interface.tensor_specs(model.graph.inputs, "input")
    outputs = interface.tensor_specs(model.graph.outputs, "output")
    values = interface.lift_variables(model, variables)
    with as_model_error():
        forget_shapes(model)
        infer_shapes(model)
        if avoid_saturation(model, is_optimized=True):
            normal_form.tidy(model)
    return FloatModel(model, inputs, outputs, values, source.size_bytes, task=source.task)
