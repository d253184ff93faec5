"""Helpers for reading an ONNX graph, and a builder that adds nodes to it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lowbit.runtime.analysis.trace import RANDOM_OPERATORS

MOVES_VALUES = frozenset(
    {"Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
"""Operators whose output holds only values of their first input."""
CHANNELS_LAST, CHANNELS_FIRST, SWAP_HEADS = (0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1, 3)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types


def is_random(node: ir.Node) -> bool:
    if is_op(node, "Dropout") and (training := optional_operand(node, 2)):
        return (stated := constant(training)) is None or bool(stated.any())
    return is_op(node, *RANDOM_OPERATORS)


def has_subgraph(node: ir.Node) -> bool:
    return any(
        each.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS) for each in node.attributes.values()
    )


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    if value is None:
        raise ValueError(f"{node.op_type} node {node.name!r} lacks input {index}")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def constant(value: ir.Value | None) -> np.ndarray | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The value of a numeric constant that has one element and at most one axis."""
    array = constant(value)
    if array is None or array.size != 1 or array.ndim > 1 or array.dtype.kind not in "fiu":
        return None
    return float(array.reshape(()))


def rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def same_shape(a: ir.Value, b: ir.Value) -> bool:
    """Whether two values have the same shape in every run."""
    return a.shape is not None and a.shape == b.shape and not a.shape.has_unknown_dim()


def producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that computes a value, if it is one of these operators."""
    return value.producer() if is_op(value.producer(), *op_types) else None


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """A value's only reader, if it is in the same graph and, when any are named, one of these operators."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    reader = next(iter(uses)).node
    return reader if reader.graph is value.graph and (not op_types or is_op(reader, *op_types)) else None


def transposed_from(value: ir.Value) -> tuple[ir.Value, Sequence[int]] | None:
    """The input and the order of axes, if the value comes from a Transpose that states its order."""
    node = producer(value, "Transpose")
    return (operand(node, 0), attribute(node, "perm")) if node and attribute(node, "perm") else None


def final_uses(value: ir.Value, through: frozenset[str]) -> Iterator[tuple[ir.Node, int]]:
    """The uses of a value, looking past the operators ``through`` that take it as their first input."""
    for use in value.uses():
        if use.idx == 0 and is_op(use.node, *through) and not use.node.outputs[0].is_graph_output():
            yield from final_uses(use.node.outputs[0], through)
        else:
            yield use


def nodes(model: ir.Model) -> list[ir.Node]:
    """Every node, those in If and Loop bodies too, as a list that edits do not disturb."""
    return list(model.graph.all_nodes())


def rewrite(node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> None:
    """Makes a node compute its outputs with another operator."""
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.clear()
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})


class Builder:
    """Adds nodes just before an anchor node. Its names are unique in the model."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {
            value.name
            for graph in model.graphs()
            for value in (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs))
        } | {node.name for node in nodes(model)}
        self._anchor: ir.Node | None = None
        self._stems: dict[ir.Node, str] = {}
        self._count = 0

    def before(self, anchor: ir.Node) -> "Builder":
        self._anchor = anchor
        return self

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._count += 1
            name = f"{hint}_{self._count}"
        self._taken.add(name)
        return name

    def constant(self, array: np.ndarray | ir.TensorProtocol, hint: str = "constant") -> ir.Value:
        tensor = ir.Tensor(array) if isinstance(array, np.ndarray) else array
        value = ir.val(self.fresh_name(hint), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def integers(self, values: Sequence[int]) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def add(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        if self._anchor is None or self._anchor.graph is None:
            raise RuntimeError("the builder has no anchor")
        stem = self._stems.get(self._anchor) or self._anchor.name or self._anchor.op_type
        name = self.fresh_name(f"{stem}/{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name)
        self._stems[node] = stem  # Names would otherwise grow along a chain of new anchors.
        node.outputs[0].name = name
        self._anchor.graph.insert_before(self._anchor, node)
        if domain:
            self.model.opset_imports[domain] = 1
        return node.outputs[0]

    def cast(self, value: ir.Value, source: ir.DataType | None, target: ir.DataType) -> ir.Value:
        return value if source == target else self.add("Cast", value, to=int(target))

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        """Adds a Transpose, merged with any that produced the value, unless the result does nothing."""
        if earlier := transposed_from(value):
            value, order = earlier[0], [earlier[1][axis] for axis in order]
        if list(order) == sorted(order):
            return value
        return self.add("Transpose", value, perm=[int(axis) for axis in order])

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Readers of ``old`` read ``new``, which takes over its name, type and shape."""
        name, old.name = old.name, self.fresh_name("replaced")
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
