"""Gives a model's random operators fixed draws, so that two forms of the model can be compared.

    before: RandomNormalLike(x)
    after:  Gather(table, the position of each element of x)

The table depends only on the node's name. A seed would not do: ONNX Runtime's generators move on with each
run. Only the copies that the compiler runs are changed; a bundle draws fresh numbers.
"""

import zlib
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import Builder, attribute, is_op, is_random, nodes, operand, opset

_TABLE_SIZE = 16381  # A prime, so that the draws do not repeat along an axis.
_FIRST_OPSET_WITH_NONZERO, _FIRST_OPSET_WITH_ALLOWZERO = 9, 14
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def with_fixed_draws(model: ir.Model) -> ir.Model:
    """A copy, or the model itself if it draws nothing."""
    if not any(map(is_random, nodes(model))):
        return model
    model = model.clone()
    builder = Builder(model)
    for node, turn in list(_random_nodes(model.graph, None)):
        if node.op_type == "Dropout":
            node.resize_inputs(1)
        elif opset(model) >= _FIRST_OPSET_WITH_NONZERO and node.graph is not None:
            builder.replace(node.outputs[0], _draw(builder.before(node), node, turn))
            node.graph.remove(node, safe=True)
    return model


def _random_nodes(graph: ir.Graph, turn: ir.Value | None) -> Iterator[tuple[ir.Node, ir.Value | None]]:
    """Each comes with the counter of the Loop around it, since a loop may run until a draw suits it."""
    for node in graph:
        if is_random(node):
            yield node, turn
        for each in node.attributes.values():
            if each.type == ir.AttributeType.GRAPH:
                body = each.as_graph()
                yield from _random_nodes(body, body.inputs[0] if is_op(node, "Loop") else turn)


def _draw(builder: Builder, node: ir.Node, turn: ir.Value | None) -> ir.Value:
    rng = np.random.default_rng(zlib.crc32((node.name or "").encode()))
    given = (operand(node, 0).dtype if node.inputs else None) or _FLOAT
    dtype = ir.DataType(
        attribute(node, "dtype", ir.DataType.INT32 if node.op_type == "Multinomial" else given)
    )

    def pick(table: np.ndarray, shape: ir.Value) -> ir.Value:
        return builder.add(
            "Gather", builder.constant(table.astype(np.float32)), _places(builder, shape, turn)
        )

    if node.op_type == "Multinomial":  # The largest of the logits plus Gumbel noise is such a draw.
        rows = builder.add(
            "Reshape", builder.cast(operand(node, 0), given, _FLOAT), builder.integers([0, 1, -1])
        )
        logits = builder.add("Expand", rows, builder.integers([1, attribute(node, "sample_size", 1), 1]))
        scores = builder.add("Add", logits, pick(rng.gumbel(size=_TABLE_SIZE), builder.add("Shape", logits)))
        return builder.cast(builder.add("ArgMax", scores, axis=2, keepdims=0), _INT64, dtype)
    if node.op_type.startswith("RandomNormal"):
        table = rng.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), _TABLE_SIZE)
    else:
        table = rng.uniform(attribute(node, "low", 0), attribute(node, "high", 1), _TABLE_SIZE)
    shape = (
        builder.add("Shape", operand(node, 0)) if node.inputs else builder.integers(attribute(node, "shape"))
    )
    if node.op_type == "Bernoulli":
        hits = builder.add("Less", pick(table, shape), builder.cast(operand(node, 0), given, _FLOAT))
        return builder.cast(hits, ir.DataType.BOOL, dtype)
    return builder.cast(pick(table, shape), _FLOAT, dtype)


def _places(builder: Builder, shape: ir.Value, turn: ir.Value | None) -> ir.Value:
    """A tensor of this shape that counts through the table. Older opsets have neither Range nor Mod."""
    ones = builder.add("ConstantOfShape", shape, value=ir.tensor(np.ones(1, np.float32)))
    places = builder.add("NonZero", builder.add("Reshape", ones, builder.integers([-1])))
    if turn is not None:
        places = builder.add("Add", places, builder.add("Mul", turn, builder.add("Size", ones)))
    period = builder.integers([_TABLE_SIZE])
    places = builder.add("Sub", places, builder.add("Mul", builder.add("Div", places, period), period))
    allowzero = 1 if opset(builder.model) >= _FIRST_OPSET_WITH_ALLOWZERO else None
    return builder.add("Reshape", places, shape, allowzero=allowzero)
