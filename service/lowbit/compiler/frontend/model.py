"""The uncompressed model, in the form that every later stage takes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from lowbit.bundle.manifest import TensorSpec
from lowbit.compiler import normal_form
from lowbit.compiler.frontend.interface import (
    fix_input_shapes,
    forget_doubtful_sizes,
    lift_variables,
    tensor_specs,
)
from lowbit.compiler.frontend.source import Source
from lowbit.compiler.serialize import Run, load
from lowbit.errors import LowbitError, ModelError
from lowbit.runtime.batching import Tensors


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

    def load(self) -> Run:
        with _as_model_error():
            return load(self.ir, self.variables)


def prepare(source: Source, shapes: Mapping[str, tuple[int, ...]], variables: Iterable[str]) -> FloatModel:
    """Puts the source's graph into normal form, and applies --input-shape and --variable."""
    model = source.model
    with _as_model_error():
        normal_form.run(model)
    fix_input_shapes(model, shapes)
    inputs, outputs = tensor_specs(model.graph.inputs, "input"), tensor_specs(model.graph.outputs, "output")
    forget_doubtful_sizes(model)
    return FloatModel(model, inputs, outputs, lift_variables(model, variables), source.size_bytes)


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except LowbitError:
        raise
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"The model is not valid ONNX ({error.__cause__ or error}); export it again."
        ) from error
