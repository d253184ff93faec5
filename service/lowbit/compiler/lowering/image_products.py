"""Multiplies two of our own images with our own operator, as squeeze-and-excite does.

before: Mul(Conv(x), Conv(Pool(x)))
after:  the same with ai.lowbit.Mul
"""

import onnx_ir as ir

from lowbit.compiler.graph import Builder, is_op, nodes
from lowbit.kernels.library import DOMAIN


def lower_image_products(builder: Builder) -> None:
    for node in nodes(builder.model):
        if is_op(node, "Mul") and all(map(_is_our_image, node.inputs)):
            builder.replace(node.outputs[0], builder.before(node).add("Mul", *node.inputs, domain=DOMAIN))


def _is_our_image(value: ir.Value | None) -> bool:
    node = value and value.producer()
    return bool(node and node.domain == DOMAIN and node.op_type in ("Conv", "Pool"))
