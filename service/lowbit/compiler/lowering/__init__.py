"""Turns the fp32 graph and a plan for its weights into the graph that the bundle holds."""

import onnx_ir as ir

from lowbit.bundle.variables import as_feed
from lowbit.compiler import normal_form
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import Builder
from lowbit.compiler.lowering.activations import round_activations
from lowbit.compiler.lowering.attention import fuse_attention
from lowbit.compiler.lowering.channels_last import keep_channels_last
from lowbit.compiler.lowering.epilogue import fuse_epilogues
from lowbit.compiler.lowering.image_products import lower_image_products
from lowbit.compiler.lowering.layer_norm import fuse_layer_norms
from lowbit.compiler.lowering.operators import lower_layer, lower_uncompressed_convolutions
from lowbit.compiler.lowering.shared_rounding import share_rounding
from lowbit.compiler.lowering.transposes import cancel_transposes
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.layers import find_layers
from lowbit.compiler.quantization.plan import Plan
from lowbit.compiler.serialize import Run, load

_FUSIONS = (
    fuse_attention,
    fuse_layer_norms,
    keep_channels_last,
    cancel_transposes,
    fuse_epilogues,
    lower_image_products,
    share_rounding,
)


def lower(source: FloatModel, plan: Plan, options: Options, fuses: bool = True) -> ir.Model:
    """A new model, which shares its tensors with ``source`` and ``plan``."""
    model = source.ir.clone()
    builder = Builder(model)
    layers = find_layers(model, source.variables)
    if options.activations:
        round_activations(builder, layers, options, plan.activation_scales)
    for layer in layers:
        if (stored := plan.weights.get(layer.name)) and stored.format:
            # Only the present value of a variable has been seen to suit integers.
            is_requested = plan.requests_integers and layer.name not in source.variables
            integers = not options.exact and (is_requested or not stored.format.integers_on_request)
            lower_layer(builder, layer, stored, integers)
    lower_uncompressed_convolutions(builder, layers)
    normal_form.tidy(model)
    for fuse in _FUSIONS if fuses else ():
        fuse(builder)
        normal_form.tidy(model)
    return model


def load_lowered(lowered: ir.Model, plan: Plan) -> Run:
    return load(lowered, {spec.name: as_feed(spec, plan.weights[spec.name].data) for spec in plan.variables})
