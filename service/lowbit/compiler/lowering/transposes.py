"""Removes the transposes that lowering makes needless: between two convolutions, and around attention.

before: Transpose(Transpose(x))    Shape(Transpose(x))
after:  x                          Gather(Shape(x), order)
"""

import onnx_ir as ir

from lowbit.compiler.graph import Builder, attribute, is_op, nodes, operand
from lowbit.kernels.library import DOMAIN


def cancel_transposes(builder: Builder) -> None:
    for node in nodes(builder.model):
        if not is_op(node, "Transpose", "Shape"):
            continue
        if node.op_type == "Transpose":
            _move_above_rounding(builder, node)
        source = operand(node, 0).producer()
        if not (source and is_op(source, "Transpose") and (order := attribute(source, "perm"))):
            continue
        builder.before(node)
        if node.op_type == "Shape":
            axes = builder.integers(order[attribute(node, "start", 0) : attribute(node, "end")])
            builder.replace(
                node.outputs[0], builder.add("Gather", builder.add("Shape", operand(source, 0)), axes)
            )
        elif second := attribute(node, "perm"):
            _redirect(builder, node.outputs[0], builder.transpose(operand(node, 0), second))


def _redirect(builder: Builder, old: ir.Value, new: ir.Value) -> None:
    """``new`` keeps its own name, which may be that of an input or of another output."""
    if old.is_graph_output():
        builder.replace(old, builder.add("Identity", new))
    else:
        old.replace_all_uses_with(new)


def _move_above_rounding(builder: Builder, transpose: ir.Node) -> None:
    """RoundFp8 works on each value alone, so it need not keep two transposes apart."""
    rounding, order = operand(transpose, 0).producer(), attribute(transpose, "perm")
    if not (order and rounding and (rounding.domain, rounding.op_type) == (DOMAIN, "RoundFp8")):
        return
    if is_op(operand(rounding, 0).producer(), "Transpose"):
        moved = builder.before(transpose).transpose(operand(rounding, 0), order)
        attributes = {name: each.value for name, each in rounding.attributes.items()}
        _redirect(builder, transpose.outputs[0], builder.add("RoundFp8", moved, domain=DOMAIN, **attributes))
