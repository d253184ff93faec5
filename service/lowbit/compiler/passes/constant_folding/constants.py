"""Replaces computed values with constants, unless that would make the model larger."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lowbit.compiler.frontend.model import unoptimized
from lowbit.compiler.frontend.shapes import Facts
from lowbit.compiler.graph import Builder, has_subgraph, is_op, is_random, nodes
from lowbit.compiler.serialize import load
from lowbit.errors import InferenceError, ModelError

SMALL_VALUES = 256
"""A tensor with fewer values costs about as much to store as the nodes that compute it."""
_MOST_NEW_VALUES = 1 << 20
_QUANTIZING = ("DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear")
_COMPRESSIBLE = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_SELECTING = ("Compress", "NonZero", "Unique")


def fold_known_sizes(builder: Builder, facts: Facts) -> bool:
    """Folds the arithmetic on shapes whose result is the same in every run."""
    changed = False
    for node in nodes(builder.model):
        for value in node.outputs:
            known = facts[value].values if value in facts else None
            if known is not None and value.dtype and all(isinstance(each, int) for each in known.flat):
                changed |= _store(builder, value, known.astype(np.int64).astype(value.dtype.numpy()))
    return changed


def fold_constants(builder: Builder) -> bool:
    """ONNX Runtime computes the values, so they are those that the model would have had."""
    changed = False
    for graph in list(builder.model.graphs()):  # One by one: a branch that is never taken may be invalid.
        foldable = _foldable(graph)
        wanted = [value for node in foldable for value in node.outputs if _is_small(value) and value.uses()]
        for group in _groups(foldable):
            results = [v for node in group for v in node.outputs if not (_is_small(v) or _is_inner(v, group))]
            freed = {
                v for node in group for v in node.inputs if v and v.is_initializer() and _is_inner(v, group)
            }
            if sum(map(_bytes, results)) <= sum(map(_bytes, freed)):
                wanted += results
        for value, array in _evaluate(builder.model, list(foldable), wanted):
            changed |= _store(builder, value, array)
    return changed


def _foldable(graph: ir.Graph) -> dict[ir.Node, None]:
    """In order, the nodes whose results are constant and of a bounded size."""
    found: dict[ir.Node, None] = {}
    for node in graph:
        inputs = [value for value in node.inputs if value]
        if node.domain or is_op(node, *_QUANTIZING) or is_random(node) or has_subgraph(node):
            continue
        if not all(value.is_initializer() or value.producer() in found for value in inputs):
            continue
        most = max(_MOST_NEW_VALUES, sum(_count(value) or 0 for value in inputs))
        is_bounded = is_op(node, *_SELECTING) and all(map(_is_small, inputs))
        counts = [0 if is_bounded else _count(value) for value in node.outputs]
        if all(map(_is_numeric, node.outputs)) and all(n is not None and n <= most for n in counts):
            found[node] = None
    # The compiler sees through these itself. Folding them would copy a weight, and untie a tied one.
    for node in reversed(list(found)):
        result = node.outputs[0]
        is_view = is_op(node, "Cast", "Identity", "Transpose") and not _is_small(result)
        is_float = all(value and value.dtype in _COMPRESSIBLE for value in node.inputs)
        if is_view and is_float and not any(reader in found for reader in result.consumers()):
            del found[node]
    return found


def _groups(foldable: dict[ir.Node, None]) -> Iterator[dict[ir.Node, None]]:
    """The sets of nodes that large values connect, such as the slices of one weight."""
    left = dict(foldable)
    while left:
        members = [left.popitem()[0]]
        for node in members:
            for value in (*node.inputs, *node.outputs):
                if value and not _is_small(value):
                    near = (value.producer(), *value.consumers())
                    members += [each for each in near if each in left and not left.pop(each)]
        yield dict.fromkeys(members)


def _evaluate(
    model: ir.Model, foldable: list[ir.Node], wanted: list[ir.Value]
) -> Iterator[tuple[ir.Value, np.ndarray]]:
    needed, waiting = set[ir.Node](), [value.producer() for value in wanted]
    for node in waiting:
        if node and node not in needed:
            needed.add(node)
            waiting += [value.producer() for value in node.inputs if value]
    if not needed:
        return
    steps = [node for node in foldable if node in needed]
    stored = dict.fromkeys(v for node in steps for v in node.inputs if v and v.is_initializer())
    view = ir.GraphView([], wanted, nodes=steps, initializers=list(stored), name="constants")
    part = view.clone()
    part.opset_imports.update(model.opset_imports)
    try:
        answers = load(unoptimized(ir.Model(part, ir_version=model.ir_version)), {})({})
    except (InferenceError, ModelError):
        return
    yield from [(value, answers[value.name or ""]) for value in wanted]


def _store(builder: Builder, value: ir.Value, array: np.ndarray) -> bool:
    """The constant takes the value's name, unless that is an output's, which a node must compute."""
    if not value.uses():
        return False
    name = value.name or ""
    stored = builder.constant(array, name)
    for reader, index in list(value.uses()):
        reader.replace_input_with(index, stored)
    if not value.is_graph_output():
        value.name = builder.fresh_name("folded")
        stored.name = name
    return True


def _is_inner(value: ir.Value, group: dict[ir.Node, None]) -> bool:
    return not value.is_graph_output() and all(reader in group for reader in value.consumers())


def _is_numeric(value: ir.Value) -> bool:
    return (
        isinstance(value.type, ir.TensorType)
        and value.type.dtype.numpy().isbuiltin == 1
        and (value.dtype != ir.DataType.STRING)
    )


def _count(value: ir.Value) -> int | None:
    return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else None


def _is_small(value: ir.Value) -> bool:
    count = _count(value)
    return is_op(value.producer(), *_SELECTING) if count is None else count < SMALL_VALUES


def _bytes(value: ir.Value) -> float:
    """A bfloat16 weight counts as float32, which it must become before it can be compressed."""
    dtype = ir.DataType.FLOAT if value.dtype == ir.DataType.BFLOAT16 else value.dtype
    return (_count(value) or 0) * (dtype.itemsize if dtype and dtype != ir.DataType.STRING else 0)
