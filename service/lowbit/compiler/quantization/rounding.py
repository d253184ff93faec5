"""Chooses the precision for one weight, and rounds it to nearest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lowbit.compiler.options import Options
from lowbit.compiler.quantization.layers import Layer
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format
from lowbit.formats.panels import PANEL_COLUMNS
from lowbit.formats.registry import TIED_TABLE_FORMAT, widening

SMALLEST_WEIGHT_VALUES = 256
_NARROWEST_TABLE = 8  # A narrower table is more likely to hold exact numbers than embeddings.
_BLOCK_VALUES = 1 << 18
_SAME_WIDTH_ALLOWANCE = 1.125


@dataclass(frozen=True)
class StoredWeight:
    """A layer's weight as it goes into the bundle. Without a format it is left as it was."""

    format: Format | None = None
    data: np.ndarray = None  # type: ignore[assignment]
    relative_error: float = 0.0
    output_error: float | None = None
    reason: str | None = None

    def size_bytes(self, layer: Layer) -> int:
        return self.data.size if self.format else layer.array.nbytes


def reason_to_leave(layer: Layer, options: Options) -> str | None:
    if layer.array.dtype.kind != "f" and not layer.uses:
        return f"it is {layer.array.dtype.name}, not float32 or float16"
    if not layer.uses:
        return f"it is read by {', '.join(layer.other_readers)}, which lowbit does not compress"
    if options.keeps(layer.names):
        return "--keep names it"
    if layer.other_readers:
        return f"it is also read by {', '.join(layer.other_readers)}, which needs its exact values"
    is_narrow_table = layer.depth < _NARROWEST_TABLE and any(use.kind == "lookup" for use in layer.uses)
    if layer.array.size < SMALLEST_WEIGHT_VALUES or is_narrow_table:
        return "it is too small to gain from compression"
    return None


def useful_precisions(layer: Layer, options: Options) -> list[str]:
    """From the chosen precision up, those that are smaller than the source and than any with more bits."""
    useful: dict[Format, int] = {}
    for precision in reversed(widening(options.precision)):
        format = options.formats(precision)[0]
        size = format.packed_bytes(layer.columns, layer.depth)
        limit = min(
            (useful[each] for each in useful if each.bits > format.bits), default=layer.array.nbytes + 1
        )
        # A float16 source gains no bytes at fp16, but it gains the kernels and shared memory.
        is_same_width = format.bits == 8 * layer.array.itemsize
        if size < limit or (is_same_width and size < layer.array.nbytes * _SAME_WIDTH_ALLOWANCE):
            useful[format] = size
    return [format.precision for format in reversed(useful)]


def narrowest(layer: Layer, options: Options) -> StoredWeight:
    """Plain rounding at the chosen precision. A budget alone decides how wide a tied table must be."""
    if options.limits or options.formats(options.precision)[0].suits_tied_tables or not layer.is_tied:
        return compress(layer, options, options.precision)
    stored = compress(layer, options, TIED_TABLE_FORMAT.precision)
    return replace(stored, reason=stored.reason or "this embedding table is also the output layer")


def compress(layer: Layer, options: Options, precision: str) -> StoredWeight:
    """Rounds to nearest at ``precision``, or at the next wider one that holds the weight and saves bytes."""
    reason = None
    useful = useful_precisions(layer, options)
    for candidate in widening(precision):
        if candidate not in useful:
            reason = reason or f"{candidate} would be no smaller, as it needs padding"
        elif stored := _round_to_nearest(layer, options.formats(candidate)[0]):
            return replace(stored, reason=reason)
        else:
            reason = reason or f"its values are beyond the range of {candidate}"
    return StoredWeight(reason=reason)


def column_blocks(layer: Layer, block_values: int = _BLOCK_VALUES) -> Iterator[slice]:
    """Slices of whole panels, small enough that working memory does not grow with the layer."""
    step = max(1, block_values // (layer.depth * PANEL_COLUMNS)) * PANEL_COLUMNS
    return (slice(start, start + step) for start in range(0, layer.columns, step))


def _round_to_nearest(layer: Layer, format: Format) -> StoredWeight | None:
    data = np.empty(format.packed_bytes(layer.columns, layer.depth), np.uint8)
    errors, energies = np.empty(layer.columns), np.empty(layer.columns)
    for columns in column_blocks(layer):
        values = layer.matrix(columns)
        try:
            matrix = format.quantize(values)
        except InvalidInputError:
            return None
        errors[columns], energies[columns] = _energies(matrix.values() - values), _energies(values)
        packed, start = matrix.pack(), format.packed_bytes(columns.start, layer.depth)
        data[start : start + packed.size] = packed
    # The median overlooks the dead channels that trained models have.
    alive = energies > 0
    if alive.any() and np.median(errors[alive] / energies[alive]) > format.max_rounding_error**2:
        return None
    return StoredWeight(format, data, root_ratio(errors.sum(), energies.sum()))


def _energies(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", values, values, dtype=np.float64))


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    return root_ratio(_energies(actual - expected).sum(), _energies(expected).sum())


def root_ratio(squared_error: float, energy: float) -> float:
    return math.sqrt(squared_error / energy) if energy else 0.0
