"""Finds the scores behind a model's final decisions, such as an ArgMax or a choice of boxes.

A decision's error says little: it is zero until a near tie flips, and then it is huge. So the floor is held
on the values that go into it. It is also held on the logits behind probabilities, which hide their error
wherever the model is sure.
"""

from collections.abc import Iterable
from dataclasses import replace

import onnx_ir as ir

from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import MOVES_VALUES, final_uses, is_op
from lowbit.compiler.quantization.layers import Layer

_SELECTIONS = ("ArgMax", "ArgMin", "Compress", "NonMaxSuppression", "NonZero", "TopK")
_THRESHOLDS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round")


def before_decisions(source: FloatModel, layers: Iterable[Layer]) -> FloatModel | None:
    """The model with those scores as outputs, in place of what follows. None if it decides nothing."""
    graph, readers = source.ir.graph, {use.node for layer in layers for use in layer.uses}
    computed, feeding = set[ir.Value | None](), set[ir.Value | None]()
    for node in graph:
        if node in readers or (computed.intersection(node.inputs) and not is_op(node, "Shape", "Size")):
            computed.update(node.outputs)
    for node in reversed(graph):
        if node in readers or feeding.intersection(node.outputs):
            feeding.update(node.inputs)
    final = [x for x in graph if computed.intersection(x.inputs) and not feeding.intersection(x.outputs)]
    # In a model that gives only floats and selects nothing, a comparison is part of an activation.
    decides = any(is_op(x, *_SELECTIONS) for x in final) or any(
        x.numpy_dtype.kind != "f" for x in source.outputs
    )
    decided, scores = set[ir.Value | None](), dict[str | None, None]()
    for node in final:
        is_decision = decides and (
            is_op(node, *_SELECTIONS, *_THRESHOLDS) or decided.intersection(node.inputs)
        )
        if is_decision or (is_op(node, "Softmax", "Sigmoid") and _is_given_out(node.outputs[0])):
            scores |= {x.name: None for x in node.inputs if x and x in computed and x not in decided}
        if is_decision:
            decided.update(node.outputs)
    if not scores:
        return None
    names = dict.fromkeys([*(x.name for x in graph.outputs if x not in decided), *scores])
    model = source.ir.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name or ""] for name in names)
    return replace(source, ir=model)


def _is_given_out(value: ir.Value) -> bool:
    readers = (node for node, _ in final_uses(value, MOVES_VALUES) if is_op(node, "Concat", *MOVES_VALUES))
    return value.is_graph_output() or any(node.outputs[0].is_graph_output() for node in readers)
