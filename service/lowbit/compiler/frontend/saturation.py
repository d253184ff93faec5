"""Keeps the integer products of an already quantized model exact on every CPU.

    before: MatMulInteger(x: uint8, W: int8, x_zero, w_zero)
    after:  MatMulInteger(x: uint8, W + 128: uint8, x_zero, w_zero + 128)

Without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in 16 bits, and clips those that overflow. It
multiplies uint8 x uint8 exactly.
"""

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import Builder, constant, is_op, nodes, operand, optional_operand

_OFFSET = 128
_SIGNED_OPERANDS = {
    ("", "ConvInteger"): {1: 3},
    ("", "MatMulInteger"): {1: 3},
    ("", "QLinearConv"): {3: 5},
    ("", "QLinearMatMul"): {3: 5},
    ("com.microsoft", "DynamicQuantizeLSTM"): {1: 9, 2: 11},
    ("com.microsoft", "DynamicQuantizeMatMul"): {1: 3},
    ("com.microsoft", "MatMulIntegerToFloat"): {1: 5},
    ("com.microsoft", "QAttention"): {1: 7},
    ("com.microsoft", "QGemm"): {3: 5},
}
"""For each operator, the inputs that may be signed, each with the input that is its zero point."""


def avoid_saturation(model: ir.Model, is_optimized: bool) -> bool:
    """Returns whether anything changed.

    ONNX Runtime's optimizer does the same for most constant weights, and only on the CPUs that need it.
    """
    builder, changed = Builder(model), False
    for node in nodes(model):
        if is_optimized and _dequantizes_an_input(node):  # The optimizer would join it with a product.
            middle = _unsigned(builder.before(node), optional_operand(node, 2))
            node.resize_inputs(3)
            node.replace_input_with(0, _unsigned(builder, operand(node, 0)))
            node.replace_input_with(2, builder.add("Expand", middle, builder.add("Shape", operand(node, 1))))
            changed = True
        for index, zero_index in _SIGNED_OPERANDS.get((node.domain, node.op_type), {}).items():
            signed = operand(node, index)
            if signed.dtype != ir.DataType.INT8 or operand(node, 0).dtype == ir.DataType.INT8:
                continue
            zero = optional_operand(node, zero_index)
            is_constant = all(constant(each) is not None for each in (signed, zero) if each)
            if is_optimized and is_constant and node.op_type != "ConvInteger":
                continue
            node.resize_inputs(max(len(node.inputs), zero_index + 1))
            node.replace_input_with(index, _unsigned(builder.before(node), signed))
            node.replace_input_with(zero_index, _unsigned(builder, zero))
            changed = True
    return changed


def _dequantizes_an_input(node: ir.Node) -> bool:
    codes = operand(node, 0) if is_op(node, "DequantizeLinear") else None
    return codes is not None and codes.dtype == ir.DataType.INT8 and codes.is_graph_input()


def _unsigned(builder: Builder, signed: ir.Value | None) -> ir.Value:
    if signed is None:
        return builder.constant(np.array(_OFFSET, np.uint8))
    if (array := constant(signed)) is not None:
        return builder.constant(np.asarray(array.view(np.uint8) ^ _OFFSET), signed.name or "")
    wide = builder.cast(signed, ir.DataType.INT8, ir.DataType.INT32)
    moved = builder.add("Add", wide, builder.constant(np.array(_OFFSET, np.int32)))
    return builder.cast(moved, ir.DataType.INT32, ir.DataType.UINT8)
