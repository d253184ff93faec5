"""For --activations fp8: rounds what each Conv, MatMul and Gemm multiplies, other than its stored weights.

before: Conv(x, W)
after:  Conv(RoundFp8(x), W)
"""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from lowbit.compiler.graph import Builder, is_op, nodes, operand
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.layers import Layer
from lowbit.formats.casts.fp8 import DEFAULT_FP8_FORMATS
from lowbit.kernels.library import DOMAIN

Fp8Scale = tuple[str, int]
"""A format and a log2_scale."""


def rounded_operands(
    model: ir.Model, layers: Sequence[Layer], options: Options
) -> Iterator[tuple[ir.Node, int]]:
    weights = {(use.node, int(use.kind != "left_product")): layer for layer in layers for use in layer.uses}
    for node in nodes(model):
        if not is_op(node, "Conv", "MatMul", "Gemm"):
            continue
        read = [weights[node, index] for index in (0, 1) if (node, index) in weights]
        if options.keeps([node.name, *(layer.name for layer in read)]):
            continue
        types = {value.dtype for value in (*node.inputs[:2], *node.outputs) if value} - {None}
        if types <= {ir.DataType.FLOAT, ir.DataType.FLOAT16} and (types or read):
            yield from ((node, index) for index in (0, 1) if (node, index) not in weights)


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
