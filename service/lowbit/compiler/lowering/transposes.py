"""Removes the transposes that lowering makes needless: between two convolutions, and around attention.

before: Transpose(Transpose(x))    Shape(Transpose(x))
after:  x                          Gather(Shape(x), order)
"""

import onnx_ir as ir

from lowbit.compiler.graph import Builder, attribute, is_op, nodes, operand, transposed_from


def cancel_transposes(builder: Builder) -> None:
    for node in nodes(builder.model):
        if not is_op(node, "Transpose", "Shape"):
            continue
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
