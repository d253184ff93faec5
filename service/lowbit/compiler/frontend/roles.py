"""Guesses the role of an integer input: a mask, lengths, or indices into a table."""

import re

import onnx_ir as ir

from lowbit.compiler.graph import MOVES_VALUES, attribute, final_uses, is_op, operand

_KEEPS_INDICES = MOVES_VALUES | {"Cast"}


def is_mask(name: str | None) -> bool:
    return "mask" in (name or "").lower()


def is_length(name: str) -> bool:
    return re.search(r"(^|[^a-z])(seq)?len(gth)?s?($|[^a-z])", name.lower()) is not None


def lookups(value: ir.Value) -> list[ir.Node]:
    """The nodes that use a value as indices."""
    uses = final_uses(value, _KEEPS_INDICES)
    return [node for node, index in uses if index == 1 and is_op(node, "Gather", "GatherElements")]


def smallest_table(value: ir.Value) -> int | None:
    """The fewest entries of any table that a value indexes."""
    sizes = []
    for node in lookups(value):
        shape, axis = operand(node, 0).shape, attribute(node, "axis", 0)
        if shape is not None and -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int):
            sizes.append(size)
    return min(sizes, default=None)
