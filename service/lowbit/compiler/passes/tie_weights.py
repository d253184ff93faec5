"""Stores once a matrix that an exporter wrote twice, as it does for a tied embedding.

before: Gather(E, ids)    MatMul(h, F), where F holds the transpose of E
after:  Gather(E, ids)    MatMul(h, Transpose(E))

Copies stay apart unless the kernels would pack them alike, since one packed matrix serves only one side.
"""

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import Builder
from lowbit.compiler.passes.constant_folding.constants import SMALL_VALUES
from lowbit.compiler.quantization.layers import Layer, find_layers


def run(model: ir.Model) -> None:
    builder = Builder(model)
    seen: dict[tuple[object, ...], list[Layer]] = {}
    for layer in find_layers(model, {}):
        value, matrix = layer.value, layer.array
        if matrix.ndim < 2 or matrix.size < SMALL_VALUES or value.is_graph_output():
            continue
        # A transpose has the same diagonal, so only true candidates are compared in full.
        alike = seen.setdefault((matrix.dtype, *sorted(matrix.shape), matrix.diagonal().tobytes()), [])
        for first in alike:
            if _packed_axes(first) == _packed_axes(layer) and np.array_equal(first.array, matrix):
                value.replace_all_uses_with(first.value)
                break
            is_packed_alike = matrix.ndim == 2 and _packed_axes(first) == _packed_axes(layer)[::-1]
            if is_packed_alike and np.array_equal(first.array.T, matrix):
                transposed = builder.before(model.graph[0]).transpose(first.value, (1, 0))
                transposed.type, transposed.shape = value.type, value.shape
                value.replace_all_uses_with(transposed)
                break
        else:
            alike.append(layer)


def _packed_axes(layer: Layer) -> tuple[int, ...]:
    """Empty for a weight that cannot be compressed."""
    return layer.axes if layer.uses and not layer.other_readers else ()
