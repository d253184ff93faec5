"""Decides how every weight and variable is stored."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from lowbit.bundle.manifest import VariableSpec
from lowbit.bundle.variables import Value, store_value
from lowbit.compiler.graph import nodes
from lowbit.compiler.job import Job
from lowbit.compiler.options import matches
from lowbit.compiler.quantization.compression import (
    Stored,
    compress,
    reason_to_leave,
    relative_error,
    store_by_default,
)
from lowbit.compiler.quantization.layers import Layer, find_layers
from lowbit.compiler.stages.calibrate import calibrate
from lowbit.errors import InvalidInputError


def quantize(job: Job) -> None:
    job.layers = find_layers(job.model, job.variables)
    _check_keep(job)
    compressible = []
    for layer in job.layers:
        if layer.name in job.variables:
            job.plan[layer.name] = _store_variable(job, layer)
        elif not job.options.compresses:
            job.plan[layer.name] = Stored()
        elif reason := reason_to_leave(layer, job.options):
            job.plan[layer.name] = Stored(reason=reason)
        else:
            compressible.append(layer)
    if job.fitting_feeds:
        calibrate(job, compressible)
    else:
        _round_to_nearest(job, compressible)


def _round_to_nearest(job: Job, layers: Sequence[Layer]) -> None:
    total_bytes, done_bytes = sum(layer.array.nbytes for layer in layers), 0
    for layer in layers:
        job.progress("Compressing weights", done_bytes / total_bytes)
        done_bytes += layer.array.nbytes
        job.plan[layer.name] = store_by_default(layer, job.options, partial(compress, layer, job.options))


def _check_keep(job: Job) -> None:
    names = [*(layer.name for layer in job.layers), *(node.name for node in nodes(job.model))]
    for glob in job.options.keep:
        if not any(matches(name, glob) for name in names):
            examples = [layer.name for layer in job.layers if layer.uses][:3]
            raise InvalidInputError(
                f"keep {glob!r} matches no node or weight; weights have names like {examples}."
            )


def _store_variable(job: Job, layer: Layer) -> Stored:
    """A variable's format is part of the model's interface, so it never depends on the present value."""
    options = job.options
    compressed = layer.uses and layer.array.size and options.compresses and not options.keeps(layer.names)
    format = options.formats(options.precision)[0] if compressed else None
    spec = job.variable_specs[layer.name] = VariableSpec(
        name=layer.name,
        format=format.name if format else layer.array.dtype.name,
        shape=layer.array.shape,
        placement=options.variables[layer.name],
        member=f"variables/{len(job.variable_specs)}.bin",
        axes=layer.axes if format else None,
        group_size=format.group_size if format else 0,
        bounds=job.variable_bounds.get(layer.name),
    )
    if format and not np.isfinite(layer.array).all():
        raise InvalidInputError(
            f"Variable {layer.name!r} has NaN or infinity, so it cannot be compressed; --keep it."
        )
    data = store_value(spec, job.preset_values.get(layer.name) or Value({"x": layer.array}))
    if not format:
        return Stored(data=data)
    values = format.unpack(data, layer.columns, layer.depth).values()
    return Stored(format, data, relative_error(layer.matrix(), values))
