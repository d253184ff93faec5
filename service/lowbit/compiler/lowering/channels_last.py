"""Keeps images channels-last from one of our convolutions to the next, through pooling and arithmetic.

before: Transpose(x, to channels first) -> Relu -> MaxPool -> Transpose(to channels last)
after:  x -> Relu -> Pool
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lowbit.compiler.graph import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    Builder,
    attribute,
    constant,
    is_op,
    nodes,
    operand,
    optional_operand,
    rank,
    transposed_from,
)
from lowbit.kernels.library import DOMAIN

_UNARY = (
    *("Abs", "Cast", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Identity"),
    *("LeakyRelu", "Mish", "Neg", "Relu", "Sigmoid", "Softplus", "Sqrt", "Tanh"),
)
_BROADCASTING = ("Add", "Div", "Max", "Min", "Mul", "PRelu", "Sub")
_WHOLE_IMAGE = {"GlobalAveragePool": "mean", "GlobalMaxPool": "max", "ReduceMean": "mean"}


def window_attributes(node: ir.Node, sizes: Sequence[int]) -> dict[str, Any] | None:
    """A Conv's or a pool's 2-D window, for our operators. None where runtimes disagree on its padding."""
    strides, dilations = (list(attribute(node, name) or (1, 1)) for name in ("strides", "dilations"))
    window = {"kernel_shape": list(sizes), "strides": strides, "dilations": dilations}
    mode, ceil_mode = attribute(node, "auto_pad") or "NOTSET", attribute(node, "ceil_mode") or None
    if mode == "NOTSET":
        return window | {"pads": list(attribute(node, "pads") or (0, 0, 0, 0)), "ceil_mode": ceil_mode}
    if ceil_mode:
        return None
    if mode == "VALID":
        return window | {"pads": [0, 0, 0, 0]}
    skips_pixels = any(step > size for step, size in zip(strides, sizes, strict=True))
    return None if skips_pixels or dilations != [1, 1] else window | {"auto_pad": mode}


def channels_last_shape(image: ir.Value) -> ir.Shape:
    shape = image.shape if image.shape and len(image.shape) == 4 else ir.Shape([None] * 4)
    return ir.Shape([shape[axis] for axis in CHANNELS_LAST])


def keep_channels_last(builder: Builder) -> None:
    for node in nodes(builder.model):
        if not any(map(_is_transposed, node.inputs)) or _reads_other_outputs(node):
            continue
        old = node.outputs[0]
        new = _pool(builder.before(node), node) or _elementwise(builder, node)
        if new is None:
            continue
        if is_op(node, "ReduceMean") and not attribute(node, "keepdims", 1):
            builder.replace(old, builder.add("Flatten", new))
        else:
            new.type, new.shape = old.type, channels_last_shape(old)
            builder.replace(old, builder.add("Transpose", new, perm=CHANNELS_FIRST))


def _is_transposed(value: ir.Value | None) -> bool:
    earlier = value and transposed_from(value)
    return bool(earlier and tuple(earlier[1]) == CHANNELS_FIRST)


def _reads_other_outputs(node: ir.Node) -> bool:
    return any(each.uses() or each.is_graph_output() for each in node.outputs[1:])


def _pool(builder: Builder, node: ir.Node) -> ir.Value | None:
    if (
        not is_op(node, "AveragePool", "MaxPool", *_WHOLE_IMAGE)
        or operand(node, 0).dtype != ir.DataType.FLOAT
    ):
        return None
    if node.op_type == "ReduceMean":
        given = constant(optional_operand(node, 1))
        if sorted(axis % 4 for axis in (attribute(node, "axes", ()) if given is None else given.flat)) != [
            2,
            3,
        ]:
            return None
    if node.op_type in _WHOLE_IMAGE:
        attributes = {"reduction": _WHOLE_IMAGE[node.op_type], "whole_image": 1}
    else:
        window, counts_pads = (
            window_attributes(node, attribute(node, "kernel_shape")),
            attribute(node, "count_include_pad"),
        )
        # With ceil_mode, a window can overhang the padding too, and that part would not count.
        # A dilated one can miss the image altogether, which has no agreed result.
        if window is None or (counts_pads and window.get("ceil_mode")) or window["dilations"] != [1, 1]:
            return None
        reduction = "max" if node.op_type == "MaxPool" else "mean_with_padding" if counts_pads else "mean"
        attributes = window | {"reduction": reduction}
    return builder.add(
        "Pool", builder.transpose(operand(node, 0), CHANNELS_LAST), domain=DOMAIN, **attributes
    )


def _elementwise(builder: Builder, node: ir.Node) -> ir.Value | None:
    """The same operator on channels-last inputs, if it does not care about the order of the axes."""
    attributes = {name: each.value for name, each in node.attributes.items()}
    if is_op(node, *_UNARY) or (node.domain, node.op_type) == (DOMAIN, "RoundFp8"):
        inputs = [builder.transpose(operand(node, 0), CHANNELS_LAST), *node.inputs[1:]]
    elif is_op(node, "Concat", *_BROADCASTING) and all(map(_can_transpose, node.inputs)):
        inputs = [_channels_last(builder, operand(node, index)) for index in range(len(node.inputs))]
        if node.op_type == "Concat":
            attributes["axis"] = CHANNELS_FIRST[attributes["axis"]]
    else:
        return None
    return builder.add(node.op_type, *inputs, domain=node.domain, **attributes)


def _can_transpose(value: ir.Value | None) -> bool:
    array = constant(value)
    return _is_transposed(value) or (
        array.ndim <= 4 if array is not None else bool(value and rank(value) in (0, 4))
    )


def _channels_last(builder: Builder, value: ir.Value) -> ir.Value:
    if rank(value) == 0:
        return value
    if (array := constant(value)) is None:
        image = builder.transpose(value, CHANNELS_LAST)
        if image.shape is None:
            image.type, image.shape = value.type, channels_last_shape(value)
        return image
    whole = array.reshape((1,) * (4 - array.ndim) + array.shape)
    return builder.constant(np.ascontiguousarray(whole.transpose(CHANNELS_LAST)))
