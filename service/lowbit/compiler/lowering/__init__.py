"""Turns the fp32 graph and a plan for its weights into the graph that the bundle holds."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import Builder
from lowbit.compiler.lowering.activations import Fp8Scale, round_activations
from lowbit.compiler.lowering.attention import fuse_attention
from lowbit.compiler.lowering.epilogue import fuse_epilogues
from lowbit.compiler.lowering.layer_norm import fuse_layer_norms
from lowbit.compiler.lowering.operators import lower_layer
from lowbit.compiler.lowering.reshapes import fix_reshape_targets
from lowbit.compiler.lowering.shared_rounding import share_rounding
from lowbit.compiler.lowering.transposes import cancel_transposes
from lowbit.compiler.options import Options
from lowbit.compiler.passes import normal_form
from lowbit.compiler.quantization.compression import Stored
from lowbit.compiler.quantization.layers import find_layers

_FUSIONS = (
    fuse_attention,
    fuse_layer_norms,
    fuse_epilogues,
    cancel_transposes,
    fix_reshape_targets,
    share_rounding,
)


def lower(
    model: ir.Model,
    variables: Mapping[str, np.ndarray],
    plan: Mapping[str, Stored],
    options: Options,
    activation_scales: Mapping[str, Fp8Scale],
) -> ir.Model:
    """A new model, which shares its tensors with ``model`` and ``plan``."""
    model = model.clone()
    builder = Builder(model)
    layers = find_layers(model, variables)
    if options.round_activations:
        round_activations(builder, layers, options, activation_scales)
    for layer in layers:
        if layer.name in plan and plan[layer.name].format:
            lower_layer(builder, layer, plan[layer.name], options.exact)
    normal_form.tidy(model)
    for fuse in _FUSIONS:
        fuse(builder)
        normal_form.tidy(model)
    return model
