"""Computes what depends on constants alone, and cleans up after exporters, with onnxscript's optimiser.

before: Conv(x, W) -> BatchNormalization        Reshape(x, Concat(constants))
after:  Conv(x, W', b')                         Reshape(x, constant)
"""

import sys

import onnx_ir as ir
from onnxscript import optimizer

from lowbit.compiler.graph import constant, is_op

_SMALL_VALUES = 256


def run(model: ir.Model) -> None:
    optimizer.optimize_ir(model, input_size_limit=sys.maxsize, should_fold=_should_fold)


def _should_fold(node: ir.Node) -> bool | None:
    # The compiler sees through these itself. Folding them would copy a weight, and untie a tied one.
    if is_op(node, "Transpose", "Cast"):
        array = constant(node.inputs[0])
        if array is not None and array.dtype.kind == "f" and array.ndim > 1 and array.size >= _SMALL_VALUES:
            return False
    return None
