"""For --activations fp8: finds the tensors to round, and chooses a format and a scale for each."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from lowbit.compiler import Progress
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import is_op, nodes, operand
from lowbit.compiler.options import Options
from lowbit.compiler.quantization.layers import Layer
from lowbit.compiler.quantization.taps import can_watch, watch
from lowbit.compiler.samples.trials import Trials
from lowbit.errors import InvalidInputError
from lowbit.formats.casts.scale import select_scale

Fp8Scale = tuple[str, int]
"""A format and a log2_scale."""
_SAMPLED_VALUES = 1 << 16
_HEADROOM = 2.0
"""Other inputs will pass the largest value seen, and saturating costs far more than one bit of range."""


def rounded_operands(
    model: ir.Model, layers: Sequence[Layer], options: Options
) -> Iterator[tuple[ir.Node, int]]:
    weights = {(use.node, int(use.kind != "left_product")): layer for layer in layers for use in layer.uses}
    for node in nodes(model):
        if not is_op(node, "Conv", "MatMul", "Gemm"):
            continue
        read = [weights[node, index] for index in (0, 1) if (node, index) in weights]
        if options.keeps([node.name, *(layer.name for layer in read)]):
            continue
        types = {value.dtype for value in (*node.inputs[:2], *node.outputs) if value} - {None}
        if types <= {ir.DataType.FLOAT, ir.DataType.FLOAT16} and (types or read):
            yield from ((node, index) for index in (0, 1) if (node, index) not in weights)


def choose_activation_scales(
    model: FloatModel, trials: Trials, layers: Sequence[Layer], options: Options, progress: Progress
) -> dict[str, Fp8Scale]:
    """Only the user's samples show how large activations will be."""
    if not (options.activations and trials.is_real):
        return {}
    operands = (operand(*each) for each in rounded_operands(model.ir, layers, options))
    peaks = {value.name or "": 0.0 for value in operands if can_watch(model.ir, value)}
    if not peaks:
        return {}
    fitting = trials.fitting()
    sampled: dict[str, list[np.ndarray]] = {name: [] for name in peaks}
    rng, share = np.random.default_rng(0), -(-_SAMPLED_VALUES // len(fitting))
    for index, values in enumerate(watch(model, peaks, fitting)):
        progress("Choosing activation scales", index / len(fitting))
        for name, x in values.items():
            if (finite := x[np.isfinite(x)]).size:
                peaks[name] = max(peaks[name], float(np.abs(finite).max()))
                sampled[name].append(rng.choice(finite, share))
    return {
        name: _choose(name, sampled[name], peak, options.fp8_format) for name, peak in peaks.items() if peak
    }


def _choose(name: str, sampled: list[np.ndarray], peak: float, format: str | None) -> Fp8Scale:
    # Every format holds a power of two exactly, so this limits the scale without favouring a format.
    limit = 2.0 ** np.ceil(np.log2(peak * _HEADROOM) - 0.5)
    try:
        choice = select_scale(np.concatenate([*sampled, [limit]]), format)
    except InvalidInputError as error:
        raise InvalidInputError(
            f"The activation {name!r} reaches {peak:g}, which fp8 cannot hold at any scale; name the node"
            " that reads it in --keep."
        ) from error
    return choice.format, choice.log2_scale
