"""Stores once a matrix that an exporter wrote twice, as it does for a tied embedding.

before: Gather(E, ids)    MatMul(h, F), where F holds the transpose of E
after:  Gather(E, ids)    MatMul(h, Transpose(E))
"""

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import Builder, constant

_SMALL_VALUES = 256


def run(model: ir.Model) -> None:
    builder = Builder(model)
    seen: dict[tuple[object, ...], list[tuple[ir.Value, np.ndarray]]] = {}
    for value in list(model.graph.initializers.values()):
        matrix = constant(value)
        if matrix is None or matrix.ndim != 2 or matrix.size < _SMALL_VALUES or value.is_graph_output():
            continue
        # A transpose has the same diagonal, so only true candidates are compared in full.
        alike = seen.setdefault((matrix.dtype, *sorted(matrix.shape), matrix.diagonal().tobytes()), [])
        for first, first_matrix in alike:
            if np.array_equal(first_matrix, matrix):
                value.replace_all_uses_with(first)
                break
            if np.array_equal(first_matrix.T, matrix):
                transposed = builder.before(model.graph[0]).transpose(first, (1, 0))
                transposed.type, transposed.shape = value.type, value.shape
                value.replace_all_uses_with(transposed)
                break
        else:
            alike.append((value, matrix))
