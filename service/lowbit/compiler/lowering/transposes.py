"""Removes the transposes that lowering makes needless: between two convolutions, and around attention.

before: Transpose(Transpose(x))    Shape(Transpose(x))
after:  x                          Gather(Shape(x), order)
"""

import onnx_ir as ir

from lowbit.compiler.graph import Builder, attribute, is_op, nodes, operand, producer, transposed_from
from lowbit.kernels.library import DOMAIN


def cancel_transposes(builder: Builder) -> None:
    for node in nodes(builder.model):
        if not is_op(node, "Transpose", "Shape"):
            continue
        if node.op_type == "Transpose":
            _move_above_rounding(builder, node)
        if not (earlier := transposed_from(operand(node, 0))):
            continue
        source, order = earlier
        builder.before(node)
        if node.op_type == "Shape":
            axes = builder.integers(order[attribute(node, "start", 0) : attribute(node, "end")])
            builder.replace(node.outputs[0], builder.add("Gather", builder.add("Shape", source), axes))
        elif second := attribute(node, "perm"):
            _redirect(builder, node.outputs[0], builder.transpose(operand(node, 0), second))


def _redirect(builder: Builder, old: ir.Value, new: ir.Value) -> None:
    """Like ``Builder.replace``, but ``new`` keeps its name, which may be an input's or an output's."""
    if old.is_graph_output():
        builder.replace(old, builder.add("Identity", new))
    else:
        old.replace_all_uses_with(new)


def _move_above_rounding(builder: Builder, transpose: ir.Node) -> None:
    """Swaps a Transpose with the elementwise RoundFp8 before it, so that it can cancel an earlier one."""
    rounding, order = operand(transpose, 0).producer(), attribute(transpose, "perm")
    if not (order and rounding and (rounding.domain, rounding.op_type) == (DOMAIN, "RoundFp8")):
        return
    if producer(operand(rounding, 0), "Transpose"):
        moved = builder.before(transpose).transpose(operand(rounding, 0), order)
        attributes = {name: each.value for name, each in rounding.attributes.items()}
        _redirect(builder, transpose.outputs[0], builder.add("RoundFp8", moved, domain=DOMAIN, **attributes))
