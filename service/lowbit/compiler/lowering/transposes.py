"""Removes the transposes that lowering makes needless: between two convolutions, and around attention.

before: Transpose(Transpose(x))    Shape(Transpose(x))
after:  x                          Gather(Shape(x), order)
"""

from lowbit.compiler.graph import Builder, attribute, is_op, nodes, operand


def cancel_transposes(builder: Builder) -> None:
    for node in nodes(builder.model):
        if not is_op(node, "Transpose", "Shape") or node.outputs[0].is_graph_output():
            continue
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
            node.outputs[0].replace_all_uses_with(builder.transpose(operand(node, 0), second))
