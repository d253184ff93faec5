"""Operators that read a shape, or make a tensor from nothing but numbers."""

import numpy as np

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.facts import (
    MOST_TRACKED_VALUES,
    Fact,
    Node,
    Place,
    numbers,
    of_tensor,
    of_values,
)
from lowbit.runtime.analysis.sizes import Shape, Size


def as_size(value: Size) -> Size:
    """A value that is used as a size, and so is not negative in any run that succeeds."""
    return value if sizes.is_count(value) else sizes.opaque("size", value)


def repeated_place(shape: Shape) -> Place | None:
    """The place of rows that are all alike, because they were made by repeating a shared value."""
    return next((Place(axis) for axis, size in enumerate(shape) if sizes.varies(size)), None)


def _shape(node: Node) -> Fact:
    node.excused.add(0)
    return of_values(node.shape()[node.attribute("start", 0) : node.attribute("end")])


def _size(node: Node) -> Fact:
    node.excused.add(0)
    return of_values(sizes.product(node.shape()))


def _constant(node: Node) -> Fact:
    name = node.proto.attribute[0].name
    value = node.attribute(name)
    if name == "value":
        return of_tensor(value)
    if name in ("value_int", "value_ints"):
        return of_values(value)
    return Fact() if name == "sparse_value" else Fact(np.shape(value))


def _constant_of_shape(node: Node) -> Fact:
    shape = tuple(map(as_size, node.target(0)))
    count, filling = sizes.product(shape), node.attribute("value")
    values = None if filling is None else of_tensor(filling).values
    if values is not None and isinstance(count, int) and 0 < count <= MOST_TRACKED_VALUES:
        return of_values(np.full(numbers(shape), values.item(), object))
    return Fact(shape, repeated_place(shape))


def _range(node: Node) -> Fact:
    start, limit, step = (node.elements(index).item() for index in range(3))
    span = sizes.subtract(limit, start)
    if all(isinstance(each, int) for each in (start, limit, step)):
        length: Size = len(range(start, limit, step))
    elif step == 1 and sizes.is_count(span):
        length = span
    else:
        length = sizes.opaque("range", start, limit, step)
    if (start, limit, step) == (0, sizes.LENGTH, 1):
        node.excused.add(1)
        return Fact((length,), Place(0), node.reason("numbers the rows"), below=1, row_stride=1)
    return Fact((length,), below=limit if (start, step) == (0, 1) else None)


RULES = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Shape": _shape,
    "Size": _size,
}
