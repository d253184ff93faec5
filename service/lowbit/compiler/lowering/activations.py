"""For --activations fp8: rounds what each Conv, MatMul and Gemm multiplies, other than its stored weights.

before: Conv(x, W)
after:  Conv(RoundFp8(x), W)
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from lowbit.compiler.graph import Builder, operand
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.activations import Fp8Scale, rounded_operands
from lowbit.compiler.quantization.layers import Layer
from lowbit.formats.casts.fp8 import DEFAULT_FP8_FORMATS
from lowbit.kernels.library import DOMAIN


def round_activations(
    builder: Builder, layers: Sequence[Layer], options: Options, scales: Mapping[str, Fp8Scale]
) -> None:
    done: dict[tuple[ir.Value, object], ir.Value] = {}
    for node, index in list(rounded_operands(builder.model, layers, options)):
        x = operand(node, index)
        if (x, node.graph) not in done:
            dtype = next(
                (v.dtype for v in (*node.inputs[:2], *node.outputs) if v and v.dtype), ir.DataType.FLOAT
            )
            format_name, log2_scale = scales.get(
                x.name or "", (options.fp8_format or DEFAULT_FP8_FORMATS[0], 0)
            )
            wide = builder.before(node).cast(x, dtype, ir.DataType.FLOAT)
            rounded = builder.add("RoundFp8", wide, domain=DOMAIN, format=format_name, log2_scale=log2_scale)
            done[x, node.graph] = builder.cast(rounded, ir.DataType.FLOAT, dtype)
            done[x, node.graph].type, done[x, node.graph].shape = x.type, x.shape
        node.replace_input_with(index, done[x, node.graph])
