"""Puts a graph into the normal form that the compiler relies on. Unlike a pass, this cannot be skipped.

Functions are inlined, every constant is an initializer of the main graph and not also an input, names are
unique, nodes are in order, nothing is unused, and the standard domain is named "".
"""

import onnx_ir as ir
from onnx_ir.passes import common

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def run(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    common.RemoveInitializersFromInputsPass()(model)
    common.InlinePass()(model)
    common.NameFixPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    tidy(model)
    if any(value.type is None for value in model.graph.outputs):  # An inner value, exposed by name alone.
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def tidy(model: ir.Model) -> None:
    common.TopologicalSortPass()(model)
    common.RemoveUnusedNodesPass()(model)
    while _detach_removed_readers(model):
        common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)


def _detach_removed_readers(model: ir.Model) -> bool:
    """Detaches the nodes inside a removed If or Loop from the outer values they read. True if any were."""
    live = set(model.graph.all_nodes())
    values = [value for node in live for value in node.outputs]
    values += [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    stale = [use for value in values for use in value.uses() if use.node not in live]
    for node, index in stale:
        node.replace_input_with(index, None)
    return bool(stale)
