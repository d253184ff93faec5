"""Works out the shape of every value from the inputs' shapes alone.

A model may state shapes for its outputs and inner values, but no runtime enforces them, and they are often
left over from the example with which it was exported. After ``infer_shapes``, a number in a shape holds in
every run, and sizes that share a name are equal in every run.
"""

from collections.abc import Iterator
from itertools import count

import onnx
import onnx_ir as ir

from lowbit.compiler.graph import Builder, is_op, nodes
from lowbit.compiler.serialize import split_weights
from lowbit.runtime.analysis.facts import Fact
from lowbit.runtime.analysis.sizes import Size
from lowbit.runtime.analysis.trace import all_graphs, trace

Facts = dict[ir.Value, Fact]

_LOOP_COUNTERS = 2


def forget_shapes(model: ir.Model) -> None:
    """Leaves only the shapes that the runtime checks: those of the inputs, and of the weights."""
    names = set[str]()
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([_enforced(size, names) for size in value.shape])
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())

    # ONNX Runtime needs the ranks of what enters and leaves the body of a Loop or a Scan.
    kept: dict[ir.Value, ir.Shape] = {}
    for node in nodes(model):
        if is_op(node, "Loop", "Scan"):
            body = node.attributes["body"].as_graph()
            ends = [value for value in (*body.inputs, *body.outputs) if value.graph is body]
            kept |= {v: ir.Shape([None] * len(v.shape)) for v in ends if v.shape is not None}
            if node.op_type == "Loop":
                kept |= {v: v.shape for v in body.inputs[:_LOOP_COUNTERS] if v.shape is not None}
    for value in _inner_values(model):
        value.shape = kept.get(value)


def _enforced(size: int | ir.SymbolicDim, names: set[str]) -> int | str | None:
    """Inputs may use one name for sizes that differ, and some exporters write -1 for a free size."""
    if isinstance(size, int):
        return size if size >= 0 else None
    if not size.value or size.value in names:
        return None
    names.add(size.value)
    return size.value


def infer_shapes(model: ir.Model) -> Facts:
    """Gives each value its type and shape where they can be found. Those that it has already are trusted."""
    inner = _named_apart(model)
    proto = split_weights(model)[0]
    inferred = {
        value.name: value.type.tensor_type
        for graph in all_graphs(onnx.shape_inference.infer_shapes(proto).graph)
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type
    }
    hints = {
        name: [size.dim_value if size.HasField("dim_value") else None for size in kind.shape.dim]
        for name, kind in inferred.items()
        if kind.HasField("shape")
    }
    found = trace(proto, {}, hints)
    values = (*model.graph.inputs, *model.graph.initializers.values(), *inner)
    facts = {value: found[value.name] for value in values if value.name and value.name in found}

    names = _SizeNames(model, facts)
    for value in inner:
        if value.type is None and value.name in inferred:
            value.dtype = ir.DataType(inferred[value.name].elem_type)
        shape = facts[value].shape if value in facts else None
        if shape is not None and value.producer() and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape([names[size] for size in shape])
    return facts


class _SizeNames:
    """One name for each symbolic size: the model's own, if an input has it."""

    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self._names: dict[Size, str] = {
            size: stated.value
            for value in model.graph.inputs
            for size, stated in zip(facts[value].shape or (), value.shape or (), strict=False)
            if not isinstance(stated, int) and stated.value
        }
        taken = set(self._names.values())
        self._unused = (name for number in count() if (name := f"d{number}") not in taken)

    def __getitem__(self, size: Size) -> int | str | None:
        if isinstance(size, int):
            return size if size >= 0 else None
        if size not in self._names:
            self._names[size] = next(self._unused)
        return self._names[size]


def _inner_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graph.subgraphs():
        yield from graph.inputs
    for node in nodes(model):
        yield from node.outputs


def _named_apart(model: ir.Model) -> list[ir.Value]:
    """The inner values. Those of different subgraphs may share a name, and are renamed."""
    builder, values = Builder(model), [value for value in _inner_values(model) if value.name]
    outer = (*model.graph.inputs, *model.graph.initializers.values())
    seen = {value.name for value in outer}
    for value in sorted(values, key=lambda value: value.graph is not model.graph):
        if value.name in seen:
            value.name = builder.fresh_name(value.name or "")
        seen.add(value.name)
    return values
