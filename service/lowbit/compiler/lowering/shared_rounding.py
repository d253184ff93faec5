"""Rounds an input once for all the products that read it, as attention's query, key and value do.

before: MatMul(x, Wq), MatMul(x, Wk)
after:  r = RoundRows(x), MatMul(x, Wq, rounded=r), MatMul(x, Wk, rounded=r)
"""

from collections import defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from lowbit.compiler.graph import Builder, attribute, nodes, operand
from lowbit.kernels.library import DOMAIN

_ROUNDED = 4
_INTEGER_ROWS = {"int4": "int8", "e4m3fnuz": "int16", "e4m3fn": "int16"}


def share_rounding(builder: Builder) -> None:
    groups: defaultdict[Hashable, list[ir.Node]] = defaultdict(list)
    for node in nodes(builder.model):
        if (node.domain, node.op_type) != (DOMAIN, "MatMul") or attribute(node, "exact"):
            continue
        if rows := _INTEGER_ROWS.get(attribute(node, "format")):
            groups[node.graph, operand(node, 0), rows, attribute(node, "group_size")].append(node)
    for first, *others in groups.values():
        if not others:
            continue
        weight = {name: attribute(first, name) for name in ("format", "columns", "depth", "group_size")}
        rounded = builder.before(first).add("RoundRows", operand(first, 0), domain=DOMAIN, **weight)
        for product in (first, *others):
            product.resize_inputs(_ROUNDED + 1)
            product.replace_input_with(_ROUNDED, rounded)
