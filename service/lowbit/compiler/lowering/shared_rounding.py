"""Rounds an input once for all the products that read it, as attention's query, key and value do.

before: MatMul(x, Wq), MatMul(x, Wk)
after:  r = RoundRows(x), MatMul(x, Wq, rounded=r), MatMul(x, Wk, rounded=r)
"""

from collections import defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from lowbit.compiler.graph import Builder, attribute, nodes, operand
from lowbit.formats.registry import find_format
from lowbit.kernels.library import DOMAIN

_ROUNDED = 4


def share_rounding(builder: Builder) -> None:
    groups: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
    for node in nodes(builder.model):
        if (node.domain, node.op_type) != (DOMAIN, "MatMul") or attribute(node, "exact"):
            continue
        format = find_format(attribute(node, "format"), attribute(node, "group_size"))
        if format.integer_activations:
            groups[node.graph, operand(node, 0), format.integer_activations, format.group_size].append(node)
    for first, *others in groups.values():
        if not others:
            continue
        weight = {
            name: attribute(first, name) for name in ("format", "columns", "depth", "group_size", "integers")
        }
        rounded = builder.before(first).add("RoundRows", operand(first, 0), domain=DOMAIN, **weight)
        for product in (first, *others):
            product.resize_inputs(_ROUNDED + 1)
            product.replace_input_with(_ROUNDED, rounded)
