"""Computes once what a graph computes twice: the same operator on the same inputs, or the same sizes."""

from collections.abc import Hashable

import onnx_ir as ir

from lowbit.compiler.frontend.shapes import Facts
from lowbit.compiler.graph import has_subgraph, is_random


def merge_repeats(model: ir.Model, facts: Facts) -> bool:
    changed = False
    for graph in list(model.graphs()):
        seen: dict[Hashable, ir.Node] = {}
        for node in graph:
            if node.domain or is_random(node) or has_subgraph(node):
                continue
            first = seen.setdefault(_key(node, facts), node)
            if first is not node and not any(value.is_graph_output() for value in node.outputs):
                for old, new in zip(node.outputs, first.outputs, strict=True):
                    old.replace_all_uses_with(new)
                graph.remove(node, safe=True)
                changed = True
    return changed


def _key(node: ir.Node, facts: Facts) -> Hashable:
    result, *others = node.outputs
    if not others and result.dtype and result in facts and (sizes := facts[result].values) is not None:
        return result.dtype, sizes.shape, *sizes.flat
    attributes = (ir.serde.serialize_attribute(each).SerializeToString() for each in node.attributes.values())
    return node.op_type, tuple(node.inputs), frozenset(attributes), *(bool(v.name) for v in node.outputs)
