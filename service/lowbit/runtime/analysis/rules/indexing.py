"""Operators that pick elements by index, or find indices."""

from dataclasses import replace

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.facts import Fact, Node, NotKnownError, Place, keeping, numbers, of_values
from lowbit.runtime.analysis.rules.shapes import as_size


def _gather(node: Node) -> Fact:
    data, indices, axis = node.shape(0), node.shape(1), node.axis(0)
    shape = (*data[:axis], *indices, *data[axis + 1 :])
    table, picks = node[0].values, node[1].values
    if table is not None and picks is not None and all(isinstance(each, int) for each in picks.flat):
        return of_values(table.take(picks.astype(int), axis))
    picked = list(range(axis, axis + len(indices)))
    stride = node[1].row_stride
    stays_in_row = stride is not None and node[1].below in (1, stride)
    if (
        stays_in_row
        and node[0].place == Place(axis)
        and data[axis] == sizes.multiply(sizes.LENGTH, stride or 0)
    ):
        return _from_own_row(node, node.result(shape, {1: picked}))
    rest = [*range(axis), None, *range(axis + len(indices), len(shape))]
    return node.result(shape, {0: rest, 1: picked})


def _from_own_row(node: Node, fact: Fact) -> Fact:
    node.mapped.add(0)
    node.excused.add(1)
    return fact


def _gather_nd(node: Node) -> Fact:
    data, (*indices, depth), shared = node.shape(0), node.shape(1), node.attribute("batch_dims", 0)
    used = shared + numbers([depth])[0]
    shape, picked = (*indices, *data[used:]), [*range(len(indices)), None]
    if node[1].starts_with_row and not shared and node[0].place == Place(0) and data[0] == sizes.LENGTH:
        return _from_own_row(node, node.result(shape, {1: picked}))
    if data[:shared] != tuple(indices[:shared]):
        return Fact(shape)
    rest = [*range(shared), *[None] * (used - shared), *range(len(indices), len(shape))]
    return node.result(shape, {0: rest, 1: picked})


def _gather_elements(node: Node) -> Fact:
    shape, rank = node.shape(1), len(node.shape(1))
    fact = node.result(shape, {0: keeping(rank, [node.axis(0)]), 1: keeping(rank)})
    return _without_broadcasting(node, fact, [] if fact.place == Place(node.axis(0)) else [0, 1])


def _scatter_elements(node: Node) -> Fact:
    kept = keeping(len(node.shape()), [node.axis(0)])
    return _without_broadcasting(node, node.result(node.shape(), dict.fromkeys(range(3), kept)), [0, 1, 2])


def _without_broadcasting(node: Node, fact: Fact, operands: list[int]) -> Fact:
    """These operators accept an operand with fewer rows, and then use only the first rows of the others."""
    if fact.place and len({node.shape(index)[fact.place.axis] for index in operands}) > 1:
        return Fact(fact.shape, mixed=node.reason("treats a row according to its position"))
    return fact


def _arg_extreme(node: Node) -> Fact:
    return replace(reduced(node, [node.axis(0)]), below=node.shape()[node.axis(0)])


def reduced(node: Node, axes: list[int]) -> Fact:
    shape = node.shape()
    if node.attribute("keepdims", 1):
        return node.result(
            [1 if i in axes else size for i, size in enumerate(shape)], {0: keeping(len(shape), axes)}
        )
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    moves = [kept.index(axis) if axis in kept else None for axis in range(len(shape))]
    return node.result([shape[axis] for axis in kept], {0: moves})


def _reduce(node: Node) -> Fact:
    rank = len(node.shape())
    every = [] if node.attribute("noop_with_empty_axes") else list(range(rank))
    return reduced(node, node.axes(1, rank) or every)


def _top_k(node: Node) -> list[Fact]:
    shape, axis = list(node.shape()), node.axis(-1)
    shape[axis] = as_size(node.elements(1).item() if node.has(1) else node.attribute("k"))
    return [node.result(shape, {0: keeping(len(shape), [axis])}) for _ in range(2)]


def _one_hot(node: Node) -> Fact:
    shape = node.shape()
    axis = range(len(shape) + 1)[node.attribute("axis", -1)]
    depth = sizes.opaque("depth", node.elements(1).item())
    return node.result(
        (*shape[:axis], depth, *shape[axis:]), {0: [i + (i >= axis) for i in range(len(shape))]}
    )


def _scatter_nd(node: Node) -> Fact:
    if not all(node[index].is_shared for index in node.given):
        raise NotKnownError
    return Fact(node.shape())


RULES = {
    "ArgMax ArgMin": _arg_extreme,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd": _reduce,
    "ReduceSum ReduceSumSquare": _reduce,
    "Scatter ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
}
