"""The model's inputs and outputs, and the weights that become inputs because they are variables."""

import difflib
from collections.abc import Iterable, Mapping
from typing import cast, get_args

import numpy as np
import onnx
import onnx_ir as ir

from lowbit.bundle.manifest import ElementType, TensorSpec
from lowbit.errors import InvalidInputError, ModelError, OptionError


def check_tensors_only(graph: onnx.GraphProto) -> None:
    for role, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            if value.type.WhichOneof("value") not in (None, "tensor_type"):
                raise _not_a_tensor(value.name, role)


def _not_a_tensor(name: str | None, role: str) -> ModelError:
    return ModelError(
        f"The {role} {name!r} is not a tensor, and lowbit serves only tensors;"
        " export the model without sequences, maps or optionals (for scikit-learn, zipmap=False)."
    )


def tensor_specs(values: Iterable[ir.Value], role: str) -> tuple[TensorSpec, ...]:
    return tuple(_tensor_spec(value, role) for value in values)


def _tensor_spec(value: ir.Value, role: str) -> TensorSpec:
    if value.type is None:
        raise ModelError(f"The {role} {value.name!r} has no type; state one in the model.")
    if not isinstance(value.type, ir.TensorType):
        raise _not_a_tensor(value.name, role)
    dtype = "string" if value.type.dtype == ir.DataType.STRING else value.type.dtype.numpy().name
    if dtype not in get_args(ElementType):
        raise ModelError(
            f"The {role} {value.name!r} is {dtype}, which lowbit cannot exchange; export it as float32."
        )
    shape = None if value.shape is None else tuple(map(_stated_size, value.shape))
    return TensorSpec(value.name or "", cast(ElementType, dtype), shape)


def _stated_size(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        return size if size >= 0 else None  # Some exporters write -1 for a free size.
    return size.value or None


def fix_input_shapes(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> None:
    inputs = {value.name: value for value in model.graph.inputs}
    for name, sizes in shapes.items():
        if name not in inputs:
            raise OptionError(f"input_shape names {name!r}, but the model's inputs are {list(inputs)}.")
        stated = _tensor_spec(inputs[name], "input").shape
        current = (None,) * len(sizes) if stated is None else stated
        if len(current) != len(sizes) or any(
            isinstance(old, int) and new not in (old, -1) for old, new in zip(current, sizes, strict=True)
        ):
            raise OptionError(
                f"input_shape gives {name!r} the shape {list(sizes)}, but the model has {list(current)}."
            )
        inputs[name].shape = ir.Shape(
            [old if new == -1 else new for old, new in zip(current, sizes, strict=True)]
        )


def lift_variables(model: ir.Model, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Turns these weights into graph inputs, so that no pass folds them away, and returns their values."""
    initializers, values = model.graph.initializers, {}
    for name in names:
        if name not in initializers:
            close = difflib.get_close_matches(name, list(initializers), cutoff=0.0)
            raise InvalidInputError(
                f"The model has no weight {name!r} that an output depends on, to make a variable;"
                f" the nearest names are {close}."
            )
        value = initializers.pop(name)
        tensor = cast(ir.TensorProtocol, value.const_value)
        value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
        if _tensor_spec(value, "variable").dtype == "string":
            raise InvalidInputError(f"Weight {name!r} holds strings; a variable must hold numbers.")
        model.graph.inputs.append(value)
        values[name] = tensor.numpy()
    return values
