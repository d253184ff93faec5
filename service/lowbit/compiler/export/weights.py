"""Lets a format write its compressed matrix as plain tensors, with standard operators that decode it.

Formats use elementary operators, which every runtime has at every opset and folds when it loads the model.
DequantizeLinear would not do: it has no bias for 4-bit groups, and ONNX Runtime repeats it on each run.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import Builder, opset

_FIRST_OPSET_WITH_SLICE_INPUTS = 10


class WeightWriter:
    """The GraphWriter for the weight called ``name``."""

    def __init__(self, builder: Builder, name: str) -> None:
        self._builder, self._name = builder, name

    def constant(self, array: np.ndarray, role: str = "") -> ir.Value:
        return self._builder.constant(
            np.asarray(array, order="C"), f"{self._name}/{role}" if role else "constant"
        )

    def add(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self._builder.add(op_type, *inputs, **attributes)

    def cast(self, value: ir.Value, dtype: type[np.generic]) -> ir.Value:
        return self._builder.cast(value, value.dtype, ir.DataType.from_numpy(np.dtype(dtype)))

    def trim(self, matrix: ir.Value, depth: int) -> ir.Value:
        """Cuts the padding off a matrix of (columns, padded depth)."""
        bounds = {"starts": [0], "ends": [depth], "axes": [1]}
        if opset(self._builder.model) < _FIRST_OPSET_WITH_SLICE_INPUTS:
            return self.add("Slice", matrix, **bounds)
        return self.add("Slice", matrix, *map(self._builder.integers, bounds.values()))
