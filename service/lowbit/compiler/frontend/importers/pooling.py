"""Appends pooling, dense layers and normalization to a graph, so that its one output is the final vector.

The compiler then measures and guards the error of that vector, which is what users get.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from lowbit.compiler.frontend.importers.modules import Dense, Normalize, Pooling, Step, Truncate
from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.compiler.frontend.importers.weights import Weights
from lowbit.compiler.frontend.importers.writer import GraphWriter

_LEAST_COUNT = 1e-9


def append_steps(
    graph: GraphWriter, x: ir.Value, steps: Sequence[Step], repository: Repository, takes_text: bool
) -> ir.Value:
    """``x`` is (batch, tokens, width) if the steps start by pooling."""
    for step in steps:
        graph.scope = type(step).__name__.lower()
        if isinstance(step, Pooling) and not takes_text:
            is_mean = step.modes == ("mean",)
            index = 0 if step.modes == ("cls",) else -1
            x = (
                graph.along("ReduceMean", x, [1], keepdims=0)
                if is_mean
                else graph.add("Gather", x, index, axis=1)
            )
        elif isinstance(step, Pooling):
            mask = graph.token_input("attention_mask" if step.include_prompt else "pooling_mask")
            mask = graph.along("Unsqueeze", graph.cast(mask), [2])
            parts = [_pool(graph, x, mask, mode, step.include_prompt) for mode in step.modes]
            x = parts[0] if len(parts) == 1 else graph.add("Concat", *parts, axis=1)
        elif isinstance(step, Dense):
            x, _ = graph.linear(x, Weights(repository, step.folder), "linear", None, step.bias)
            x = graph.add(step.activation, x)
        elif isinstance(step, Normalize):
            length = graph.add("Sqrt", graph.along("Unsqueeze", _sum(graph, graph.add("Mul", x, x)), [1]))
            x = graph.add("Div", x, graph.add("Max", length, 1e-12))
        elif isinstance(step, Truncate):
            x = graph.add("Slice", x, [0], [step.width], [1])
    return x


def _pool(graph: GraphWriter, x: ir.Value, mask: ir.Value, mode: str, starts_at_first: bool) -> ir.Value:
    """``mask`` is (batch, tokens, 1). Most modes are a weighted sum, and differ in the weights."""
    if mode == "cls" and starts_at_first:
        return graph.add("Gather", x, 0, axis=1)
    if mode == "max":
        kept = graph.add("Where", graph.cast(mask, ir.DataType.BOOL), x, float(np.finfo(np.float32).min))
        return graph.along("ReduceMax", kept, [1], keepdims=0)
    weights = mask
    if mode in ("cls", "lasttoken"):  # the token with no other before it, or after it
        others = graph.add("CumSum", mask, 1, exclusive=1, reverse=int(mode == "lasttoken"))
        weights = graph.add("Mul", mask, graph.cast(graph.add("Less", others, 0.5)))
    elif mode == "weightedmean":
        real = graph.along("Unsqueeze", graph.cast(graph.token_input("attention_mask")), [2])
        weights = graph.add("Mul", mask, graph.add("CumSum", real, 1))
    total = _sum(graph, graph.add("Mul", x, weights))
    count = graph.add("Max", graph.along("ReduceSum", weights, [1], keepdims=0), _LEAST_COUNT)
    return graph.add("Div", total, graph.add("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)


def _sum(graph: GraphWriter, x: ir.Value) -> ir.Value:
    """Adds along axis 1, in order. ReduceSum picks its order by shape, so a batch would change last bits."""
    return graph.add("Gather", graph.add("CumSum", x, 1), -1, axis=1)
