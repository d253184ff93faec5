"""Trims what a graph says about its inner values, when the bundle would otherwise outgrow its source.

That happens to a model with many nodes and few weights. Nodes and weights keep their names.
"""

import onnx_ir as ir

from lowbit.compiler.graph import Builder, nodes
from lowbit.compiler.serialize import split_weights

_NEGLIGIBLE_BYTES = 1024


def compact(model: ir.Model, most_bytes: int) -> None:
    def fits() -> bool:
        graph, files = split_weights(model)
        return graph.ByteSize() + sum(data.size for data in files.values()) <= most_bytes + _NEGLIGIBLE_BYTES

    if fits():
        return
    builder = Builder(model)
    inner = [(node, v) for node in nodes(model) for v in node.outputs if v.name and not v.is_graph_output()]
    for number, (_, value) in enumerate(inner):
        value.name = builder.fresh_name(f"{number:x}")
    if fits():
        return
    for node, value in inner:
        if not node.domain:  # ONNX Runtime infers these again.
            value.type = value.shape = None
