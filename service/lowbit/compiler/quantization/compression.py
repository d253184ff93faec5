"""Chooses how each weight is stored, and stores it that way."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lowbit.compiler.options import PRECISIONS, Options
from lowbit.compiler.quantization.layers import Layer
from lowbit.errors import InvalidInputError
from lowbit.kernels.layout import PANEL_COLUMNS, pack, packed_bytes
from lowbit.kernels.matrix import Encoding, quantize

SMALLEST_WEIGHT_VALUES = 256
_NARROWEST_TABLE = 8  # A narrower table is more likely to hold exact numbers than embeddings.
_BLOCK_VALUES = 1 << 18
# Rounding leaves well under these relative errors in any column whose range the format can hold.
_SANE_ERRORS = {"int4": 0.5, "fp8": 0.2, "fp16": 0.01}


@dataclass(frozen=True)
class Stored:
    """A layer's weight as it goes into the bundle. Without an encoding it is left as it was."""

    encoding: Encoding | None = None
    data: np.ndarray = None  # type: ignore[assignment]
    relative_error: float = 0.0
    output_error: float | None = None
    reason: str | None = None


def reason_to_leave(layer: Layer, options: Options) -> str | None:
    if layer.array.dtype.kind != "f" and not layer.uses:
        return f"it is {layer.array.dtype.name}, not float32 or float16"
    if not layer.uses:
        return f"it is read by {', '.join(layer.other_readers)}, which lowbit does not compress"
    if options.keeps(layer.names):
        return "--keep names it"
    if layer.other_readers:
        return f"it is also read by {', '.join(layer.other_readers)}, which needs its exact values"
    if any(use.axes != layer.axes for use in layer.uses):
        return "it is multiplied from both sides, which would take two copies"
    is_narrow_table = layer.depth < _NARROWEST_TABLE and any(use.kind == "lookup" for use in layer.uses)
    if layer.array.size < SMALLEST_WEIGHT_VALUES or is_narrow_table:
        return "it is too small to gain from compression"
    return None


def useful_precisions(layer: Layer, options: Options) -> list[str]:
    """From the chosen precision up, those that are smaller than every wider one, ending with fp32."""
    useful, limit = ["fp32"], layer.array.nbytes + 1
    for precision in reversed(PRECISIONS[PRECISIONS.index(options.precision) : -1]):
        size = packed_bytes(options.encoding(precision), layer.columns, layer.depth)
        # A float16 source gains no bytes at fp16, but it gains the kernels and shared memory.
        if size < limit or (precision == "fp16" and size < layer.array.size * 2.25):
            useful.insert(0, precision)
            limit = size
    return useful


def store_by_default(layer: Layer, options: Options, store: Callable[[str], Stored]) -> Stored:
    """At the chosen precision, except that int4 in a language model's output layer ruins its answers."""
    if options.precision != "int4" or not layer.is_tied:
        return store(options.precision)
    stored = store("fp8")
    return replace(stored, reason=stored.reason or "it is a table tied to an output layer")


def compress(layer: Layer, options: Options, precision: str) -> Stored:
    """At ``precision``, or at the next one that can hold the weight."""
    reason = None
    useful = useful_precisions(layer, options)
    for candidate in PRECISIONS[PRECISIONS.index(precision) : -1]:
        if candidate not in useful:
            reason = reason or f"padding it to the kernels' blocks leaves {candidate} no smaller"
        elif stored := _round_to_nearest(layer, options.encoding(candidate), _SANE_ERRORS[candidate]):
            return Stored(stored.encoding, stored.data, stored.relative_error, reason=reason)
        else:
            reason = reason or f"its values are beyond the range of {candidate}"
    return Stored(reason=reason)


def column_blocks(layer: Layer, block_values: int = _BLOCK_VALUES) -> Iterator[slice]:
    """Whole panels, few enough at a time that memory does not grow with the layer."""
    step = max(1, block_values // (layer.depth * PANEL_COLUMNS)) * PANEL_COLUMNS
    return (slice(start, start + step) for start in range(0, layer.columns, step))


def _round_to_nearest(layer: Layer, encoding: Encoding, sane_error: float) -> Stored | None:
    data = np.empty(packed_bytes(encoding, layer.columns, layer.depth), np.uint8)
    errors, energies = np.empty(layer.columns), np.empty(layer.columns)
    for columns in column_blocks(layer):
        values = layer.matrix(columns)
        try:
            matrix = quantize(values, encoding)
        except InvalidInputError:
            return None
        errors[columns], energies[columns] = _energies(matrix.values() - values), _energies(values)
        packed, start = pack(matrix), packed_bytes(encoding, columns.start, layer.depth)
        data[start : start + packed.size] = packed
    # The median overlooks the dead channels that trained models have.
    alive = energies > 0
    if alive.any() and np.median(errors[alive] / energies[alive]) > sane_error**2:
        return None
    return Stored(encoding, data, math.sqrt(errors.sum() / energies.sum()) if alive.any() else 0.0)


def _energies(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", values, values, dtype=np.float64))


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    energy = _energies(expected).sum()
    return math.sqrt(_energies(actual - expected).sum() / energy) if energy else 0.0
