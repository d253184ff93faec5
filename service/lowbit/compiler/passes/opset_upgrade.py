"""Raises an older model to the first opset that has Gelu. A newer one is left as it is.

    before: Squeeze(x, axes=[1])    Upsample(x, scales)
    after:  Squeeze(x, [1])         Resize(x, scales, "asymmetric", "floor")

Every operator that changed between opsets 7 and 20 is in one of two tables here. A model with a node that has
no exact equivalent keeps its opset.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from lowbit.compiler.graph import Builder, attribute, constant, nodes, operand, opset, rank, rewrite
from lowbit.errors import ModelError

TARGET_OPSET = 20

_OLDEST_OPSET = 7
_ONLY_EXTENDED = """
    Abs Add ArgMax ArgMin AveragePool BatchNormalization Cast CastLike Ceil Clip Compress Concat Constant
    ConstantOfShape Conv ConvTranspose CumSum DFT DepthToSpace DequantizeLinear Div Dropout Equal Erf Exp
    Expand Flatten Floor GRU Gather GatherElements GatherND Gemm Greater GreaterOrEqual GridSample Identity
    If IsInf IsNaN LRN LSTM LeakyRelu Less LessOrEqual Log Loop LpPool MatMul Max MaxPool MaxUnpool Mean
    MeanVarianceNormalization Min Mod Mul Neg NegativeLogLikelihoodLoss NonMaxSuppression NonZero OneHot
    OptionalGetElement OptionalHasElement PRelu Pow QuantizeLinear RNN Reciprocal Relu Reshape
    ScatterElements ScatterND Shape Sigmoid Sign Size SoftmaxCrossEntropyLoss SpaceToDepth Sqrt Sub Sum Tanh
    Tile Transpose Where
"""
"""These gained only types, or options whose defaults keep the old meaning, apart from any step below."""

Step = Callable[[Builder, ir.Node], None]


def run(model: ir.Model) -> None:
    if not 0 < (before := opset(model)) < TARGET_OPSET:
        return
    if before < _OLDEST_OPSET:
        raise ModelError(f"opset {before} is too old to convert")
    builder, known = Builder(model), {*_ONLY_EXTENDED.split(), *(op_type for op_type, _, _ in _STEPS)}
    for node in nodes(model):
        if node.domain:
            continue
        if node.op_type not in known and not _is_unchanged(node.op_type, before):
            raise _no_equivalent(node)
        for op_type, changed_in, step in _STEPS:
            if node.op_type == op_type and before < changed_in:
                step(builder.before(node), node)
    model.opset_imports[""] = TARGET_OPSET


def _is_unchanged(op_type: str, version: int) -> bool:
    """ONNX Runtime has operators of its own in the standard domain. Some exist only in old opsets."""
    if not onnx.defs.has(op_type, TARGET_OPSET):
        return op_type in ("LayerNormalization", "SimplifiedLayerNormalization")
    return onnx.defs.get_schema(op_type, TARGET_OPSET).since_version <= version or not onnx.defs.has(
        op_type, version
    )


def _no_equivalent(node: ir.Node) -> ModelError:
    return ModelError(f"{node.op_type} node {node.name!r} has no exact equivalent in opset {TARGET_OPSET}")


def _refuse(builder: Builder, node: ir.Node) -> None:
    raise _no_equivalent(node)


def _to_inputs(builder: Builder, node: ir.Node, **defaults: object) -> None:
    """Moves attributes to the inputs after the first, in this order. Floats take the first input's type."""
    node.resize_inputs(1 + len(defaults))
    for index, (name, default) in enumerate(defaults.items(), 1):
        value = attribute(node, name, default)
        node.attributes.pop(name, None)
        if value is None:
            continue
        if not isinstance(value, float):
            node.replace_input_with(index, builder.constant(np.array(value, np.int64, ndmin=1)))
            continue
        number = builder.constant(np.array(value, np.float32))
        if operand(node, 0).dtype != ir.DataType.FLOAT:
            number = builder.add("CastLike", number, operand(node, 0))
        node.replace_input_with(index, number)


def _set(builder: Builder, node: ir.Node, **attributes: str | int) -> None:
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})


def _softmax(builder: Builder, node: ir.Node) -> None:
    """It used to work on all the axes from ``axis`` on."""
    x, axis = operand(node, 0), attribute(node, "axis", 1)
    if axis == -1 or axis + 1 == rank(x):
        _set(builder, node, axis=-1)
        return
    rows = builder.add(node.op_type, builder.add("Flatten", x, axis=axis), axis=-1)
    rewrite(node, "Reshape", rows, builder.add("Shape", x), allowzero=1)


def _resize(builder: Builder, node: ir.Node) -> None:
    """The old "nearest" rounds down on an axis that grows, and up on one that shrinks."""
    stated, mode = attribute(node, "scales"), attribute(node, "mode", "nearest")
    scales = operand(node, 1) if stated is None else builder.constant(np.array(stated, np.float32))
    rounding, factors = "floor", constant(scales)
    if node.op_type == "Resize" and mode == "nearest":
        if factors is None or factors.min() < 1 < factors.max():
            raise _no_equivalent(node)
        rounding = "ceil" if factors.min() < 1 else "floor"
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    rewrite(node, "Resize", operand(node, 0), None, scales, mode=mode.removeprefix("bi"), **settings)


def _resize_region(builder: Builder, node: ir.Node) -> None:
    if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise _no_equivalent(node)
    for index in range(1, len(node.inputs)):  # An empty tensor used to stand for an input that is left out.
        if (array := constant(node.inputs[index])) is not None and not array.size:
            node.replace_input_with(index, None)


def _split(builder: Builder, node: ir.Node) -> None:
    if not any(node.inputs[1:]):
        _set(builder, node, num_outputs=len(node.outputs))


def _batch_norm(builder: Builder, node: ir.Node) -> None:
    if len(node.outputs) > 1 or not attribute(node, "spatial", 1):
        raise _no_equivalent(node)
    node.attributes.pop("spatial", None)


def _dropout(builder: Builder, node: ir.Node) -> None:
    if len(node.outputs) > 1:
        raise _no_equivalent(node)
    rewrite(node, "Identity", operand(node, 0))


def _dft(builder: Builder, node: ir.Node) -> None:
    node.resize_inputs(3)
    node.replace_input_with(2, builder.constant(np.array(attribute(node, "axis", 1), np.int64)))
    node.attributes.pop("axis", None)


def _grid_sample(builder: Builder, node: ir.Node) -> None:
    _set(builder, node, mode=attribute(node, "mode", "bilinear").removeprefix("bi"))


def _scatter(builder: Builder, node: ir.Node) -> None:
    node.op_type = "ScatterElements"


_MOST = float(np.finfo(np.float32).max)
_axes = partial(_to_inputs, axes=None)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_STEPS: tuple[tuple[str, int, Step], ...] = (
    ("BatchNormalization", 14, _batch_norm),
    ("Clip", 11, partial(_to_inputs, min=-_MOST, max=_MOST)),
    ("DFT", 20, _dft),
    ("Dropout", 12, _dropout),
    ("GridSample", 20, _grid_sample),
    *((name, 13, _softmax) for name in ("Hardmax", "LogSoftmax", "Softmax")),
    ("Pad", 11, partial(_to_inputs, pads=None, value=None)),
    *((f"Reduce{name}", 18, _axes) for name in _REDUCTIONS),
    *((name, 13, _axes) for name in ("ReduceSum", "Squeeze", "Unsqueeze")),
    ("Resize", 11, _resize),
    ("Resize", 13, _resize_region),
    ("RoiAlign", 16, partial(_set, coordinate_transformation_mode="output_half_pixel")),
    ("Scan", 9, _refuse),
    ("Scatter", 20, _scatter),
    ("Slice", 10, partial(_to_inputs, starts=None, ends=None, axes=None)),
    ("Split", 13, partial(_to_inputs, split=None)),
    ("Split", 18, _split),
    ("TopK", 10, partial(_to_inputs, k=None)),
    ("Upsample", 20, _resize),
)
"""An operator, the opset that changed it, and what brings an older node to that opset. They run in order."""
