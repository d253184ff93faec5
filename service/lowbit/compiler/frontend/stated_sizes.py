"""Forgets the sizes that a model states but that may not hold, before any pass or fusion relies on them."""

import onnx_ir as ir

from lowbit.compiler.frontend.interface import stated_size
from lowbit.compiler.graph import nodes


def forget_doubtful_sizes(model: ir.Model) -> None:
    """Afterwards, sizes that share a name are equal in every run. Inference finds the true ones again.

    Inputs and outputs may use one name for sizes that differ, and some exporters write -1 for a free size.
    A model whose batch axis was freed by editing its inputs still states a batch of 1 inside.
    """
    names, is_reused, has_free_batch = set[str](), False, False
    for value in model.graph.inputs:
        if value.shape is None:
            continue
        sizes = list(map(stated_size, value.shape))
        for axis, size in enumerate(sizes):
            if size in names:
                sizes[axis], is_reused = None, True
            elif isinstance(size, str):
                names.add(size)
        has_free_batch |= bool(sizes) and not isinstance(sizes[0], int)
        value.shape = ir.Shape(sizes)

    inner = [value for graph in model.graph.subgraphs() for value in graph.inputs]
    for value in (*inner, *(output for node in nodes(model) for output in node.outputs)):
        if value.shape is None:
            continue
        sizes = list(map(stated_size, value.shape))
        if is_reused or value.is_graph_output():
            sizes = [None if isinstance(size, str) else size for size in sizes]
        if has_free_batch and sizes[:1] == [1] and len(sizes) > 1:
            sizes[0] = None
        value.shape = ir.Shape(sizes)
