"""What the analysis knows about a value, and the view of a node from which a rule works that out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lowbit.runtime.analysis import sizes
from lowbit.runtime.analysis.sizes import Shape, Size

MOST_TRACKED_VALUES = 64
"""The elements of larger tensors are not followed."""

AxisMap = Sequence[int | None]
"""For each axis of an operand, the result's axis that it becomes, or None if the operator works along it."""


@dataclass(frozen=True)
class Place:
    """Where the followed axis lies: it is the middle factor of ``axis``, which is outer x length x inner."""

    axis: int
    outer: Size = 1


@dataclass(frozen=True, eq=False)
class Fact:
    """A value is in one of three states. Call each position along the followed axis a row.

    It is *shared* if no row affects it, nor does their number. It is *separate* if it has a ``place``: each
    row's part depends on that row alone, and not on where the row stands. Otherwise it is *mixed*.
    """

    shape: Shape | None = None
    place: Place | None = None
    mixed: str | None = None
    """Why it is mixed. That is harmless until it reaches an output; often only its shape is read."""
    values: np.ndarray | None = None
    """The elements of a small tensor of integers or booleans, each a ``Size``."""
    floats: np.ndarray | None = None
    """The elements of a small constant of floats."""
    below: Size | None = None
    """Its elements are at least 0, and less than this."""
    row_stride: Size | None = None
    """Each element is its row's number times this, plus a separate part that ``below`` bounds.

    Such a value is mixed, but keeps its ``place``, since it is how exporters index each row's own data.
    """
    starts_with_row: bool = False
    """Likewise: each vector along the last axis is its row's number, followed by separate values."""

    @property
    def is_shared(self) -> bool:
        return not (self.place or self.mixed)


class NotKnownError(ValueError):
    """A rule lacks something that it needs, such as an operand's rank."""


class Node:
    """A node with its operands' facts.

    A rule states what it does with each operand. The result is mixed if it leaves out one that is not shared.
    """

    def __init__(self, proto: onnx.NodeProto, operands: Sequence[Fact | None], opset: int) -> None:
        self.proto, self.operands, self.opset = proto, operands, opset
        self.op_type: str = proto.op_type
        self.mapped: set[int] = set()
        """The operands whose axes the rule has followed."""
        self.excused: set[int] = set()
        """The operands that do no harm by being mixed."""

    def reason(self, problem: str) -> str:
        return f"{self.op_type} node {self.proto.name or next(iter(self.proto.output), '')!r} {problem}"

    def attribute(self, name: str, default: Any = None) -> Any:
        found = next((each for each in self.proto.attribute if each.name == name), None)
        value = default if found is None else onnx.helper.get_attribute_value(found)
        return value.decode() if isinstance(value, bytes) else value

    def has(self, index: int) -> bool:
        return index < len(self.operands) and self.operands[index] is not None

    @property
    def given(self) -> list[int]:
        return [index for index in range(len(self.operands)) if self.has(index)]

    def __getitem__(self, index: int) -> Fact:
        if (fact := self.operands[index]) is None:
            raise NotKnownError
        return fact

    def shape(self, index: int = 0) -> Shape:
        if (shape := self[index].shape) is None:
            raise NotKnownError
        return shape

    def axis(self, default: int) -> int:
        """The attribute ``axis``, counted from the front of the first operand."""
        return int(range(len(self.shape()))[self.attribute("axis", default)])

    def elements(self, index: int) -> np.ndarray:
        """A small integer operand's elements, with a symbol for each that is not known."""
        fact = self[index]
        if fact.values is not None:
            return fact.values
        count = sizes.product(self.shape(index))
        if not isinstance(count, int) or count > MOST_TRACKED_VALUES:
            raise NotKnownError
        symbols = (sizes.named((fact, i), sizes.Symbol(not fact.is_shared, False)) for i in range(count))
        return np.fromiter(symbols, object, count).reshape(numbers(self.shape(index)))

    def target(self, index: int) -> list[Size]:
        """An operand that gives only the result's sizes, and so may hold the number of rows."""
        self.excused.add(index)
        return list(self.elements(index).flat)

    def setting(self, name: str, index: int) -> list[Size] | None:
        """A list that is an attribute in older opsets and an operand in newer ones."""
        found: list[Size] | None = (
            list(self.elements(index).flat) if self.has(index) else self.attribute(name)
        )
        return found

    def axes(self, index: int, rank: int) -> list[int] | None:
        found = self.setting("axes", index)
        return None if found is None else [range(rank)[axis] for axis in numbers(found)]

    def result(self, shape: Sequence[Size], maps: Mapping[int, AxisMap]) -> Fact:
        """A result that is computed position by position along the axes that ``maps`` keeps."""
        self.mapped.update(maps)
        places, shape = set(), list(shape)
        for index, axes in maps.items():
            if place := self[index].place:
                if (axis := axes[place.axis]) is None:
                    return Fact(tuple(shape), mixed=self.reason("combines values from different rows"))
                places.add(Place(axis, place.outer))
        if len(places) > 1:
            return Fact(tuple(shape), mixed=self.reason("pairs each row with the others"))
        for place in places:
            for index, axes in maps.items():
                if place.axis not in axes:
                    continue
                size, own = self.shape(index)[axes.index(place.axis)], self[index].place
                if not own and size != 1:
                    return Fact(tuple(shape), mixed=self.reason("treats a row according to its position"))
        return Fact(tuple(shape), next(iter(places), None))


def numbers(values: Sequence[Size]) -> list[int]:
    known = [each for each in values if isinstance(each, int)]
    if len(known) < len(values):
        raise NotKnownError
    return known


def keeping(rank: int, but: Sequence[int] = ()) -> list[int | None]:
    """The map of an operator that leaves axes where they are, and works along those in ``but``."""
    return [None if axis in but else axis for axis in range(rank)]


def aligned(rank: int, result_rank: int) -> list[int | None]:
    """The map of an operand that is broadcast."""
    if rank > result_rank:
        raise NotKnownError
    return list(range(result_rank - rank, result_rank))


def broadcast(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = sizes.broadcast(result[axis], size)
    return tuple(result)


def of_values(values: object) -> Fact:
    array = np.asarray(values, object)
    return Fact(array.shape, values=array if array.size <= MOST_TRACKED_VALUES else None)


def of_tensor(tensor: onnx.TensorProto) -> Fact:
    shape = tuple(tensor.dims)
    count = sizes.product(shape)
    if not isinstance(count, int) or count > MOST_TRACKED_VALUES or tensor.data_location == tensor.EXTERNAL:
        return Fact(shape)
    if tensor.data_type in (tensor.INT64, tensor.INT32, tensor.BOOL):
        return of_values(onnx.numpy_helper.to_array(tensor).astype(np.int64))
    return Fact(
        shape, floats=onnx.numpy_helper.to_array(tensor) if tensor.data_type == tensor.FLOAT else None
    )
