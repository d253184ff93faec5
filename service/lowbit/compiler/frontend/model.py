"""The uncompressed model, in the form that every later stage takes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lowbit.bundle.manifest import TensorSpec
from lowbit.compiler import normal_form
from lowbit.compiler.frontend import interface
from lowbit.compiler.frontend.source import Source, as_model_error
from lowbit.compiler.serialize import Run, load
from lowbit.runtime.batching import Tensors
from lowbit.tasks.model import Task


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
        with as_model_error():
            return load(self.ir, self.variables)


def prepare(source: Source, shapes: Mapping[str, tuple[int, ...]], variables: Iterable[str]) -> FloatModel:
    """Puts the source's graph into normal form, and applies --input-shape and --variable."""
    model = source.model
    with as_model_error():
        normal_form.run(model)
    interface.fix_input_shapes(model, shapes)
    inputs = interface.tensor_specs(model.graph.inputs, "input")
    outputs = interface.tensor_specs(model.graph.outputs, "output")
    interface.forget_doubtful_sizes(model)
    values = interface.lift_variables(model, variables)
    return FloatModel(model, inputs, outputs, values, source.size_bytes, task=source.task)
