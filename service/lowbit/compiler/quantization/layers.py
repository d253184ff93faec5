"""Finds a model's weights, and how each is read."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import attribute, constant, is_op, operand, producer, rank

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_NUMBERED = re.compile(r"onnx::.*|(val|permute|t|transpose|const_fold_opt_)?_?\d+")
"""The names that exporters give to weights that they have transposed or folded."""
_OPERATORS = ("MatMul", "Gemm", "Conv", "Gather")


@dataclass(frozen=True)
class Use:
    """A node that can read a weight in compressed form."""

    node: ir.Node
    kind: Literal["product", "left_product", "lookup", "convolution"]
    dtype: ir.DataType
    """The type in which the node computes."""
    axes: tuple[int, ...]
    """The stored tensor's axes as (output, *input features)."""
    view: tuple[int, ...]
    """The stored tensor's axes as the node sees them."""

    @property
    def activations(self) -> ir.Value:
        return operand(self.node, 1 if self.kind in ("left_product", "lookup") else 0)


@dataclass(frozen=True)
class Window:
    """A convolution's geometry."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    stated_pads: tuple[int, ...]
    auto_pad: str
    groups: int

    def span(self, axis: int) -> int:
        return (self.sizes[axis] - 1) * self.dilations[axis] + 1

    def pads(self, axis: int, length: int) -> tuple[int, int]:
        """The padding before and after an axis of the given length."""
        if not self.auto_pad.startswith("SAME"):
            return self.stated_pads[axis], self.stated_pads[axis + len(self.sizes)]
        total = max(0, (length - 1) // self.strides[axis] * self.strides[axis] + self.span(axis) - length)
        fewer, more = total // 2, total - total // 2
        return (fewer, more) if self.auto_pad == "SAME_UPPER" else (more, fewer)


@dataclass(frozen=True)
class Layer:
    """A weight, and the nodes that read it."""

    name: str
    value: ir.Value
    array: np.ndarray
    uses: tuple[Use, ...]
    other_readers: tuple[str, ...]
    """Descriptions of the readers that cannot take it compressed."""

    @property
    def axes(self) -> tuple[int, ...]:
        return self.uses[0].axes

    @property
    def columns(self) -> int:
        return int(self.array.shape[self.axes[0]])

    @property
    def depth(self) -> int:
        return math.prod(self.array.shape[axis] for axis in self.axes[1:])

    @property
    def is_tied(self) -> bool:
        """Whether it is a table that is also multiplied, as in a language model's output layer."""
        return {use.kind for use in self.uses} > {"lookup"}

    def matrix(self, columns: slice = slice(None)) -> np.ndarray:
        """Some columns, as a float32 array of (columns, depth)."""
        part = self.array.transpose(self.axes)[columns]
        return np.ascontiguousarray(part, np.float32).reshape(len(part), self.depth)

    def window(self, use: Use) -> Window:
        node, sizes = use.node, tuple(self.array.shape[axis] for axis in use.view[2:])
        strides, dilations = (tuple(attribute(node, x) or [1] * len(sizes)) for x in ("strides", "dilations"))
        auto_pad = attribute(node, "auto_pad", "NOTSET")
        pads = tuple((auto_pad != "VALID" and attribute(node, "pads")) or [0, 0] * len(sizes))
        return Window(sizes, strides, dilations, pads, auto_pad, attribute(node, "group", 1))

    @property
    def label(self) -> str:
        """The name by which the report calls it. A variable goes by the name under which it is served."""
        is_numbered = _NUMBERED.fullmatch(self.name) and self.uses and self.value.is_initializer()
        return (self.uses[0].node.name if is_numbered else None) or self.name

    @property
    def names(self) -> list[str | None]:
        """The names by which ``--keep`` can match it: its own and those of its nodes."""
        return [self.name, *(use.node.name for use in self.uses)]


def find_layers(model: ir.Model, variables: Mapping[str, np.ndarray]) -> list[Layer]:
    """Every initializer and variable, in the order in which the graph first reads them."""
    order = {node: index for index, node in enumerate(model.graph.all_nodes())}
    stored = [*model.graph.initializers.values(), *(v for v in model.graph.inputs if v.name in variables)]
    layers = []
    for value in stored:
        array = variables[name] if (name := value.name or "") in variables else constant(value)
        if array is None:
            continue
        readers = list(_readers(value, tuple(range(array.ndim)), ir.DataType.from_numpy(array.dtype)))
        uses = sorted((each for each in readers if isinstance(each, Use)), key=lambda use: order[use.node])
        others = sorted({each for each in readers if isinstance(each, str)})
        layers.append(Layer(value.name or "", value, array, tuple(uses), tuple(others)))
    return sorted(layers, key=lambda layer: order[layer.uses[0].node] if layer.uses else len(order))


def _readers(value: ir.Value, view: tuple[int, ...], dtype: ir.DataType) -> Iterator[Use | str]:
    if value.is_graph_output():
        yield "an output"
    for node, index in value.uses():
        if is_op(node, "Identity"):
            yield from _readers(node.outputs[0], view, dtype)
        elif is_op(node, "Transpose"):
            order = attribute(node, "perm") or reversed(range(len(view)))
            yield from _readers(node.outputs[0], tuple(view[axis] for axis in order), dtype)
        elif is_op(node, "Cast") and dtype in _FLOATS and attribute(node, "to") == ir.DataType.FLOAT:
            yield from _readers(node.outputs[0], view, ir.DataType.FLOAT)
        elif is_op(node, *_OPERATORS) and dtype in _FLOATS:
            yield _use(node, index, view, dtype)
        else:
            yield node.op_type if dtype in _FLOATS else f"{node.op_type} as {dtype.numpy().name}"


def _use(node: ir.Node, index: int, view: tuple[int, ...], dtype: ir.DataType) -> Use | str:
    op = node.op_type
    if op == "Conv":
        if index != 1:
            return "Conv as its input or bias"
        return Use(node, "convolution", dtype, (view[0], *view[2:], view[1]), view)
    if len(view) != 2:
        return f"{op} as a {len(view)}-D tensor"
    if op == "Gather":
        by_row = attribute(node, "axis", 0) in (0, -2)
        return Use(node, "lookup", dtype, view, view) if by_row else "Gather by column"
    if index == 1:
        return Use(node, "product", dtype, view if attribute(node, "transB", 0) else view[::-1], view)
    if index == 2:
        return "Gemm as its bias"
    if _is_stored(operand(node, 1)) or (op == "MatMul" and rank(operand(node, 1)) is None):
        return f"{op} on the left of a weight, or of a tensor of unknown rank"
    return Use(node, "left_product", dtype, view[::-1] if attribute(node, "transA", 0) else view, view)


def _is_stored(value: ir.Value) -> bool:
    node = producer(value, "Identity", "Transpose", "Cast")
    return _is_stored(operand(node, 0)) if node else value.is_initializer()
