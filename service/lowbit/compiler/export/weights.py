"""A compressed matrix as plain tensors, and the standard operators that decode it.

They are elementary ones, which every runtime has at every opset and folds when it loads the model.
DequantizeLinear would not do: it has no bias for 4-bit groups, and ONNX Runtime repeats it on each run.
"""

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import Builder, opset
from lowbit.formats.fp8 import FP8_FORMATS
from lowbit.kernels.matrix import Matrix

_FIRST_OPSET_WITH_SLICE_INPUTS = 10


def decode(builder: Builder, matrix: Matrix, name: str) -> ir.Value:
    """Float32 of shape (columns, depth), with the bits of ``matrix.values()``."""
    if matrix.encoding.format == "int4":
        return _decode_groups(builder, matrix, name)
    codes = builder.constant(np.ascontiguousarray(matrix.codes[:, : matrix.depth]), f"{name}/codes")
    if fp8 := FP8_FORMATS.get(matrix.encoding.format):
        table = builder.constant(fp8.values, f"{name}/{fp8.name}")
        values = builder.add("Gather", table, builder.cast(codes, codes.dtype, ir.DataType.INT32))
    else:
        values = _as_floats(builder, codes)
    if not matrix.log2_scale.any():
        return values
    scale = builder.constant(np.ldexp(np.float32(1), -matrix.log2_scale), f"{name}/scale")
    return builder.add("Mul", values, scale)


def _decode_groups(builder: Builder, matrix: Matrix, name: str) -> ir.Value:
    """The low nibbles of a group's bytes hold the first half of its codes, and the high ones the rest."""
    columns, padded_depth = matrix.codes.shape
    halves = matrix.codes.reshape(columns, -1, 2, matrix.encoding.group_size // 2)
    parts = {"codes": halves[:, :, 0] | halves[:, :, 1] << 4, "scale": matrix.scale, "bias": matrix.bias}
    pairs, scale, bias = (
        _as_floats(builder, builder.constant(part, f"{name}/{role}")) for role, part in parts.items()
    )
    sixteen = builder.constant(np.array(16, np.float32))
    high = builder.add("Floor", builder.add("Div", pairs, sixteen))
    low = builder.add("Sub", pairs, builder.add("Mul", high, sixteen))
    groups = builder.add("Add", builder.add("Mul", builder.add("Concat", low, high, axis=2), scale), bias)
    values = builder.add("Reshape", groups, builder.integers([columns, padded_depth]))
    if padded_depth == matrix.depth:
        return values
    bounds = {"starts": [0], "ends": [matrix.depth], "axes": [1]}
    if opset(builder.model) < _FIRST_OPSET_WITH_SLICE_INPUTS:
        return builder.add("Slice", values, domain="", **bounds)
    return builder.add("Slice", values, *map(builder.integers, bounds.values()))


def _as_floats(builder: Builder, value: ir.Value) -> ir.Value:
    return builder.cast(value, value.dtype, ir.DataType.FLOAT)
