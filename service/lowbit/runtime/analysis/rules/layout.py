"""Operators that rearrange, repeat, join or cut tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.facts import (
    Fact,
    Node,
    NotKnownError,
    Place,
    aligned,
    broadcast,
    keeping,
    numbers,
    of_values,
)
from lowbit.runtime.analysis.rules.shapes import as_size, repeated_place
from lowbit.runtime.analysis.sizes import Size

_TO_THE_END = 2**31 - 1
"""Exporters write this or more for a slice without an end. No axis is taken to be longer."""


def _moved(node: Node, fact: Fact) -> Fact:
    """Passes on what is known of the first operand's elements, to a result that has only those."""
    x = node[0]
    if x.row_stride is not None and fact.place:
        node.excused.add(0)
        return replace(fact, mixed=x.mixed, row_stride=x.row_stride, below=x.below)
    return replace(fact, below=x.below)


def _reshaped(node: Node, shape: Sequence[Size]) -> Fact:
    """The same elements in the same order. Rows stay apart if as many blocks come before them as did."""
    x, shape = node[0], tuple(shape)
    if x.values is not None and all(isinstance(size, int) for size in shape):
        return of_values(x.values.reshape(numbers(shape)))
    if not x.place:
        return _moved(node, Fact(shape))
    node.mapped.add(0)
    before = sizes.product((*node.shape()[: x.place.axis], x.place.outer))
    if place := repeated_place(shape):
        outer = sizes.divide_exactly(before, sizes.product(shape[: place.axis]))
        if outer is not None:
            return _moved(node, Fact(shape, Place(place.axis, outer)))
    return Fact(shape, mixed=node.reason("regroups values across rows"))


def _reshape(node: Node) -> Fact:
    target, old = node.target(1), node[0].shape
    if old is None:
        varies = not (node[0].is_shared and node[1].is_shared)
        return Fact(tuple(size if size and sizes.is_count(size) else sizes.fresh(varies) for size in target))
    shape: list[Size] = []
    for axis, size in enumerate(target):
        if size == 0 and not node.attribute("allowzero"):
            shape.append(old[axis])
        elif isinstance(size, int) or sizes.is_count(size):
            shape.append(size)
        else:  # At run time it may be 0, which copies a size, or -1, which takes what the others leave.
            rest = sizes.divide(sizes.product(old), sizes.product(target[:axis] + target[axis + 1 :]))
            sources = (size, *old[axis : axis + 1], *([] if -1 in target else [rest]))
            shape.append(sizes.fresh(any(map(sizes.varies, sources))))
    if -1 in shape:
        axis = shape.index(-1)
        shape[axis] = sizes.divide(sizes.product(old), sizes.product(shape[:axis] + shape[axis + 1 :]))
    return _reshaped(node, shape)


def _flatten(node: Node) -> Fact:
    shape, axis = node.shape(), node.attribute("axis", 1)
    return _reshaped(node, (sizes.product(shape[:axis]), sizes.product(shape[axis:])))


def _squeeze(node: Node) -> Fact:
    shape = node.shape()
    axes = node.axes(1, len(shape))
    if axes == []:  # Runtimes differ on what that means.
        raise NotKnownError
    axes = axes or [axis for axis, size in enumerate(numbers(shape)) if size == 1]
    return _reshaped(node, [size for axis, size in enumerate(shape) if axis not in axes])


def _unsqueeze(node: Node) -> Fact:
    shape = list(node.shape())
    for axis in sorted(node.axes(1, len(shape) + len(node.setting("axes", 1) or ())) or ()):
        shape.insert(axis, 1)
    return _reshaped(node, shape)


def _transpose(node: Node) -> Fact:
    shape = node.shape()
    order = node.attribute("perm") or list(reversed(range(len(shape))))
    if (values := node[0].values) is not None:
        return of_values(values.transpose(order))
    back = [order.index(axis) for axis in range(len(shape))]
    return _moved(node, node.result([shape[axis] for axis in order], {0: back}))


def _expand(node: Node) -> Fact:
    old, target = node.shape(), [as_size(size) for size in node.target(1)]
    shape = broadcast(old, target)
    if node[0].place:
        return _moved(node, node.result(shape, {0: aligned(len(old), len(shape))}))
    place = repeated_place(shape)
    if place and ((1,) * (len(shape) - len(old)) + old)[place.axis] != 1:
        return Fact(shape, mixed=node.reason("treats a row according to its position"))
    return _moved(node, Fact(shape, place))


def _tile(node: Node) -> Fact:
    old, repeats = node.shape(), [as_size(size) for size in node.target(1)]
    shape = tuple(sizes.multiply(*pair) for pair in zip(old, repeats, strict=True))
    if not node[0].place:
        return Fact(shape, repeated_place(shape))
    return node.result(shape, {0: keeping(len(old), [i for i, count in enumerate(repeats) if count != 1])})


def _concat(node: Node) -> Fact:
    axis, shapes = node.axis(0), [node.shape(index) for index in node.given]
    shape = [
        reduce(sizes.add, alike) if i == axis else next((s for s in alike if isinstance(s, int)), alike[0])
        for i, alike in enumerate(zip(*shapes, strict=True))
    ]
    if any(node[i].values is not None for i in node.given) and isinstance(sizes.product(shape), int):
        try:
            return of_values(np.concatenate([node.elements(index) for index in node.given], axis))
        except NotKnownError:
            pass
    fact = node.result(
        shape, dict.fromkeys(node.given, keeping(len(shape), [axis] if len(shapes) > 1 else []))
    )
    first = node[0]
    if fact.place and axis == len(shape) - 1 and (first.row_stride, first.below, shapes[0][-1]) == (1, 1, 1):
        node.excused.add(0)
        return replace(fact, mixed=first.mixed, starts_with_row=True)
    return fact


def _split(node: Node) -> list[Fact]:
    shape, axis, count = node.shape(), node.axis(0), len(node.proto.output)
    parts = node.setting("split", 1)
    if not parts:
        even = sizes.divide_exactly(shape[axis], count)
        parts = [
            sizes.opaque(("part", i, count), shape[axis]) if even is None else even for i in range(count)
        ]
    kept = {0: keeping(len(shape), [axis])}
    return [node.result((*shape[:axis], as_size(size), *shape[axis + 1 :]), kept) for size in parts]


def _slice(node: Node) -> Fact:
    shape, starts, ends = list(node.shape()), node.setting("starts", 1) or [], node.setting("ends", 2) or []
    axes = node.axes(3, len(shape)) or range(len(starts))
    steps = node.setting("steps", 4) or [1] * len(starts)
    cut, values = [], node[0].values
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis]
        if (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= _TO_THE_END)):
            continue
        cut.append(axis)
        if all(isinstance(each, int) for each in (size, start, end, step)) and sizes.is_count(step):
            chosen = range(numbers([size])[0])[slice(*numbers([start, end, step]))]
            shape[axis], values = len(chosen), None if values is None else values.take(chosen, axis)
        else:
            shape[axis], values = _sliced_size(size, start, end, step), None
    if values is not None:
        return of_values(values)
    if not cut:
        node.excused.add(2)
    return node.result(shape, {0: keeping(len(shape), cut)})


def _sliced_size(size: Size, start: Size, end: Size, step: Size) -> Size:
    if (start, step) == (0, 1):
        for count, limit in ((size, end), (end, size)):
            if isinstance(limit, int) and limit > 0 and sizes.is_count(count):
                return sizes.at_most(count, limit)
    return sizes.opaque("slice", size, start, end, step)


def _pad(node: Node) -> Fact:
    shape, pads, padded = list(node.shape()), node.setting("pads", 1) or [], []
    axes = node.axes(3, len(shape)) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (before, after) != (0, 0):
            shape[axis] = as_size(sizes.add(shape[axis], sizes.add(before, after)))
            padded.append(axis)
    return node.result(shape, {0: keeping(len(shape), padded)})


def _blocks(node: Node) -> Fact:
    (batch, channels, *image), block = node.shape(), node.attribute("blocksize")
    spreads = node.op_type == "DepthToSpace"
    deep, wide = (sizes.divide, sizes.multiply) if spreads else (sizes.multiply, sizes.divide)
    shape = (batch, deep(channels, block * block), *(wide(size, block) for size in image))
    return node.result(shape, {0: keeping(4, (1, 2, 3))})


RULES = {
    "Concat": _concat,
    "DepthToSpace SpaceToDepth": _blocks,
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
