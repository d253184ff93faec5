"""Appends nodes to an ONNX graph, for the models and the pooling that lowbit builds itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lowbit.compiler.frontend.importers.weights import Weights
from lowbit.compiler.graph import Builder, opset

OPSET = 20
_IR_VERSION = 9
_FIRST_OPSET_WITH_AXES_AS_INPUT = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceMax": 18, "ReduceMean": 18}


class GraphWriter:
    def __init__(self, model: ir.Model | None = None) -> None:
        if model is None:
            graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="model")
            model = ir.Model(graph, ir_version=_IR_VERSION)
        self.model = model
        self.scope = "model"
        """The start of the next nodes' names."""
        self._names = Builder(model)

    def token_input(self, name: str) -> ir.Value:
        """The graph's input of this name, added as int64 of (batch, sequence) if it is new."""
        inputs = self.model.graph.inputs
        if not any(value.name == name for value in inputs):
            inputs.append(ir.val(self._names.fresh_name(name), ir.DataType.INT64, ["batch", "sequence"]))
        return next(value for value in inputs if value.name == name)

    def constant(self, array: np.ndarray, name: str | None = None) -> ir.Value:
        return self._names.constant(array, name or f"{self.scope}/constant")

    def add(self, op_type: str, *inputs: ir.Value | float | Sequence[int], **attributes: Any) -> ir.Value:
        """A Python float becomes a float32 constant, and an integer or a list of them an int64 one."""
        values = [
            each
            if isinstance(each, ir.Value)
            else self.constant(np.array(each, np.float32 if isinstance(each, float) else np.int64))
            for each in inputs
        ]
        node = ir.node(op_type, values, attributes, name=self._names.fresh_name(f"{self.scope}/{op_type}"))
        node.outputs[0].name = node.name
        self.model.graph.append(node)
        return node.outputs[0]

    def along(self, op_type: str, x: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """Adds a reduction or an Unsqueeze, spelled as the graph's opset has it."""
        if opset(self.model) >= _FIRST_OPSET_WITH_AXES_AS_INPUT[op_type]:
            return self.add(op_type, x, axes, **attributes)
        return self.add(op_type, x, axes=list(axes), **attributes)

    def cast(self, x: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return self.add("Cast", x, to=int(dtype))

    def linear(
        self, x: ir.Value, weights: Weights, name: str, width: int | None, bias: bool = True
    ) -> tuple[ir.Value, int]:
        """Adds the ``torch.nn.Linear`` called ``name`` for inputs of ``width``. Also returns its width."""
        self.scope, matrix = name, weights.read(f"{name}.weight", None, width)
        y = self.add("MatMul", x, self.constant(np.ascontiguousarray(matrix.T), f"{name}.weight"))
        if bias:
            y = self.add("Add", y, self.constant(weights.read(f"{name}.bias", len(matrix)), f"{name}.bias"))
        return y, len(matrix)

    def finish(
        self, output: ir.Value, name: str, shape: Sequence[int | str | None] | None = None
    ) -> ir.Model:
        """Makes a float32 value the graph's only output."""
        self.model.graph.outputs.clear()
        for node in self.model.graph:
            for value in node.outputs:
                if value.name == name:  # PyTorch names its values after their operators.
                    value.name = self._names.fresh_name(f"{name}_inner")
        output.name = name
        output.dtype, output.shape = ir.DataType.FLOAT, None if shape is None else ir.Shape(shape)
        self.model.graph.outputs.append(output)
        return self.model
