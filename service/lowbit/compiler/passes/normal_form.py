"""The form that the rest of the compiler relies on; unlike the passes, it cannot be skipped.

Functions are inlined, every constant is an initializer of the main graph and not also an input, names are
unique, nodes are in order, and nothing is unused.
"""

import onnx_ir as ir
from onnx_ir.passes import common

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def run(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    common.RemoveInitializersFromInputsPass()(model)
    common.InlinePass()(model)
    common.NameFixPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    tidy(model)


def tidy(model: ir.Model) -> None:
    common.TopologicalSortPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
