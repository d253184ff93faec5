"""Decides how every weight and variable is stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lowbit.bundle.manifest import VariableSpec
from lowbit.bundle.variables import store_value
from lowbit.compiler import Progress
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import nodes
from lowbit.compiler.options import Options, matches
from lowbit.compiler.quantization.activations import Fp8Scale, choose_activation_scales
from lowbit.compiler.quantization.choices import Choice, choices_for
from lowbit.compiler.quantization.fitting import calibrate
from lowbit.compiler.quantization.layers import Layer, find_layers
from lowbit.compiler.quantization.rounding import (
    StoredWeight,
    narrowest,
    reason_to_leave,
    relative_error,
)
from lowbit.compiler.samples.reference import blaming_the_samples
from lowbit.compiler.samples.trials import Trials
from lowbit.errors import InvalidInputError, OptionError
from lowbit.formats.base import Value
from lowbit.formats.registry import PRECISIONS, UNCOMPRESSED

_MOST_KEPT_BYTES = 1 << 29


class Preset(NamedTuple):
    """What a built-in example states about a variable."""

    value: Value | None = None
    """Its compiled value in its own format, to use instead of rounding the model's."""
    bounds: tuple[int, int] | None = None


@dataclass(frozen=True)
class Plan:
    layers: Sequence[Layer]
    weights: Mapping[str, StoredWeight]
    variables: Sequence[VariableSpec]
    activation_scales: Mapping[str, Fp8Scale]
    choices: Mapping[str, Sequence[Choice]]
    """The ways to store each layer that may be widened, narrowest first."""
    notes: Sequence[str]
    requests_integers: bool = False
    """Whether formats that are multiplied as integers only on request are."""
    is_calibrated: bool = False

    @property
    def precisions(self) -> str | None:
        """Those of the layers that can be compressed, narrowest first, as in ``int4+int8``."""
        formats = (x.format for name, x in self.weights.items() if x.format or name in self.choices)
        used = {each.precision if each else UNCOMPRESSED for each in formats}
        return "+".join(each for each in PRECISIONS if each in used) or None


def quantize(
    model: FloatModel,
    trials: Trials,
    options: Options,
    presets: Mapping[str, Preset],
    progress: Progress,
) -> Plan:
    """Rounds every weight to nearest."""
    layers = find_layers(model.ir, model.variables)
    _check_keep(model, layers, options.keep)
    weights, variables, compressible = {}, list[VariableSpec](), []
    for layer in layers:
        if layer.name in model.variables:
            preset = presets.get(layer.name, Preset())
            spec, weights[layer.name] = _store_variable(layer, len(variables), options, preset)
            variables.append(spec)
        elif not options.compresses:
            weights[layer.name] = StoredWeight()
        elif reason := reason_to_leave(layer, options):
            weights[layer.name] = StoredWeight(reason=reason)
        else:
            compressible.append(layer)

    total_bytes, done_bytes, choices = sum(layer.array.nbytes for layer in compressible), 0, {}
    for layer in compressible:
        progress("Compressing weights", done_bytes / total_bytes)
        done_bytes += layer.array.nbytes
        weights[layer.name] = stored = narrowest(layer, options)
        if stored.format:
            choices[layer.name] = choices_for(layer, stored, options)
    with blaming_the_samples():
        scales = choose_activation_scales(model, trials, layers, options, progress)
    return Plan(layers, weights, variables, scales, choices, [])


def calibrated(model: FloatModel, trials: Trials, plain: Plan, options: Options, progress: Progress) -> Plan:
    """The plan with its rounding fitted to the samples."""
    layers = [layer for layer in plain.layers if layer.name in plain.choices]
    weights, choices, unseen, kept_bytes = dict(plain.weights), dict(plain.choices), [], 0
    with blaming_the_samples():
        for index, fit in enumerate(calibrate(model, trials, layers, options, progress)):
            progress("Fitting the rounding", index / len(layers))
            name = fit.layer.name
            weights[name] = fit.refine(weights[name])
            choices[name] = choices_for(fit.layer, weights[name], options, fit.refine)
            if (kept_bytes := kept_bytes + fit.size_bytes) > _MOST_KEPT_BYTES:
                for each in choices[name]:  # Its statistics will be gone by the time that it is widened.
                    if each.format and each.format.uses_gptq:
                        each.stored()
                fit.release()
            if fit.is_unseen:
                unseen.append(fit.layer.label)
    notes = [
        f"{len(unseen)} of the weights, such as {name!r}, could not be calibrated: their inputs are"
        " inside an If or Loop, or were all zero or not finite on the calibration samples."
        for name in unseen[:1]
    ]
    return replace(plain, weights=weights, choices=choices, notes=notes, is_calibrated=True)


def _check_keep(model: FloatModel, layers: Sequence[Layer], globs: Sequence[str]) -> None:
    names = [*(layer.name for layer in layers), *(node.name for node in nodes(model.ir))]
    for glob in globs:
        if not any(matches(name, glob) for name in names):
            examples = [layer.label for layer in layers if layer.uses][:3]
            raise OptionError(f"keep {glob!r} matches no node or weight; weights have names like {examples}.")


def _store_variable(
    layer: Layer, index: int, options: Options, preset: Preset
) -> tuple[VariableSpec, StoredWeight]:
    """A variable's format is part of the model's interface, so it never depends on the present value."""
    compressed = layer.uses and layer.array.size and options.compresses and not options.keeps(layer.names)
    format = options.formats(options.precision)[0] if compressed else None
    spec = VariableSpec(
        name=layer.name,
        format=format.name if format else layer.array.dtype.name,
        shape=layer.array.shape,
        placement=options.variable[layer.name],
        member=f"variables/{index}.bin",
        axes=layer.axes if format else None,
        group_size=format.group_size if format else 0,
        bounds=preset.bounds,
    )
    if format and not np.isfinite(layer.array).all():
        raise InvalidInputError(
            f"Variable {layer.name!r} has NaN or infinity, so it cannot be compressed; name it in --keep."
        )
    data = store_value(spec, preset.value or Value({"x": layer.array}))
    if not format:
        return spec, StoredWeight(data=data)
    values = format.unpack(data, layer.columns, layer.depth).values()
    return spec, StoredWeight(format, data, relative_error(layer.matrix(), values))
