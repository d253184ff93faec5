"""Rules that merge the steps around a convolution or a Gemm into it.

before: Pad(x, zeros) -> Conv(W, b) -> BatchNormalization
after:  Conv(x, W', b', pads)
"""

import numpy as np
import onnx_ir as ir

from lowbit.compiler.frontend.shapes import Facts
from lowbit.compiler.graph import (
    Builder,
    attribute,
    constant,
    only_reader,
    operand,
    optional_operand,
    producer,
    rank,
    rewrite,
    scalar,
)


def _batch_norm(builder: Builder, norm: ir.Node, facts: Facts) -> bool:
    layer = producer(operand(norm, 0), "Conv", "ConvTranspose", "Gemm")
    is_inference = len(norm.outputs) == 1 and not attribute(norm, "training_mode")
    if not (layer and is_inference and attribute(norm, "spatial", 1) and only_reader(layer.outputs[0])):
        return False
    weight, given_bias = operand(layer, 1), optional_operand(layer, 2)
    array, bias = constant(weight), np.zeros(()) if given_bias is None else constant(given_bias)
    statistics = [each.astype(np.float64) for each in map(constant, norm.inputs[1:]) if each is not None]
    is_private = len(weight.uses()) == 1 and not weight.is_graph_output()
    if array is None or bias is None or len(statistics) < 4 or not is_private:
        return False
    gain, shift, mean, variance = statistics
    with np.errstate(all="ignore"):
        gain = gain / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        scaled = _scale_outputs(layer, array, gain.astype(np.result_type(array, np.float32))).astype(
            array.dtype
        )
        bias = ((attribute(layer, "beta", 1.0) * bias - mean) * gain + shift).astype(array.dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(bias).all()):
        return False
    weight.const_value = ir.Tensor(scaled, name=weight.name)
    layer.attributes.pop("beta", None)
    layer.resize_inputs(3)
    layer.replace_input_with(2, builder.constant(bias, f"{weight.name}_bias"))
    rewrite(norm, "Identity", layer.outputs[0])
    return True


def _scale_outputs(layer: ir.Node, weight: np.ndarray, gain: np.ndarray) -> np.ndarray:
    if layer.op_type == "ConvTranspose":  # Its weight is [groups x inputs, outputs of a group, *window].
        groups = attribute(layer, "group", 1)
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        return np.reshape(grouped * gain.reshape(groups, 1, -1, 1), weight.shape)
    is_first = layer.op_type == "Conv" or attribute(layer, "transB")
    return np.asarray(weight * (gain.reshape(-1, *[1] * (weight.ndim - 1)) if is_first else gain))


def _zero_bias(builder: Builder, conv: ir.Node, facts: Facts) -> bool:
    bias = constant(optional_operand(conv, 2))
    if bias is None or bias.any():
        return False
    conv.resize_inputs(2)
    return True


def _explicit_pads(builder: Builder, conv: ir.Node, facts: Facts) -> bool:
    """States the padding for an image of a fixed size, unless runtimes disagree on it."""
    image, weight = operand(conv, 0).shape, operand(conv, 1).shape
    mode, is_dilated = attribute(conv, "auto_pad", ""), any(n != 1 for n in attribute(conv, "dilations", ()))
    if not (mode.startswith("SAME") and image and weight) or is_dilated:
        return False
    totals = []
    for size, span, step in zip(
        image[2:], weight[2:], attribute(conv, "strides") or [1] * len(image), strict=False
    ):
        if not (isinstance(size, int) and isinstance(span, int)):
            return False
        totals.append((size - 1) // step * step + span - size)
    if min(totals, default=0) < -1:
        return False
    fewer, more = ([(max(0, total) + extra) // 2 for total in totals] for extra in (0, 1))
    _set_pads(conv, fewer + more if mode == "SAME_UPPER" else more + fewer)
    return True


def _pad(builder: Builder, conv: ir.Node, facts: Facts) -> bool:
    pad, mode = producer(operand(conv, 0), "Pad"), attribute(conv, "auto_pad") or "NOTSET"
    if not pad or attribute(pad, "mode", "constant") != "constant" or mode.startswith("SAME"):
        return False
    pads, filling = constant(optional_operand(pad, 1)), optional_operand(pad, 2)
    if pads is None or optional_operand(pad, 3) or (filling and scalar(filling) != 0):
        return False
    if pads.size != 2 * (rank(operand(conv, 1)) or 0):
        return False
    pads = pads.reshape(2, -1)
    if pads[:, :2].any() or pads.min() < 0:
        return False
    own = (mode == "NOTSET" and attribute(conv, "pads")) or 0
    _set_pads(conv, (pads[:, 2:].reshape(-1) + own).tolist())
    conv.replace_input_with(0, operand(pad, 0))
    return True


def _set_pads(conv: ir.Node, pads: list[int]) -> None:
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", pads))


RULES = (
    (("BatchNormalization",), _batch_norm),
    (("Conv",), _zero_bias),
    (("Conv",), _explicit_pads),
    (("Conv",), _pad),
)
