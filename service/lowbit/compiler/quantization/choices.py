"""The wider ways to store a layer. Most are never taken, so each is encoded only when it is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from lowbit.compiler.options import Options
from lowbit.compiler.quantization.layers import Layer
from lowbit.compiler.quantization.rounding import StoredWeight, compress, relative_error, useful_precisions
from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format

_SAMPLED_COLUMNS = 32
Refiner = Callable[[StoredWeight], StoredWeight]
"""Improves on a layer's plain rounding, at the same precision."""


@dataclass(frozen=True)
class Choice:
    format: Format | None
    size_bytes: int
    stored: Callable[[], StoredWeight]

    def rounding_error(self, layer: Layer) -> float:
        """That of plain rounding, on some of the columns."""
        values = layer.matrix(slice(None, None, -(-layer.columns // _SAMPLED_COLUMNS)))
        try:
            return relative_error(values, self.format.quantize(values).values()) if self.format else 0.0
        except InvalidInputError:
            return 1.0


def choices_for(
    layer: Layer, narrowest: StoredWeight, options: Options, refine: Refiner = lambda stored: stored
) -> list[Choice]:
    """The way in which a layer is stored, then each wider way, ending with the source's."""

    def encode(precision: str) -> StoredWeight:
        return refine(compress(layer, options, precision))

    choices = [Choice(narrowest.format, narrowest.size_bytes(layer), lambda: narrowest)]
    for precision in useful_precisions(layer, options):
        format = options.formats(precision)[0]
        if narrowest.format and format.bits > narrowest.format.bits:
            size_bytes = format.packed_bytes(layer.columns, layer.depth)
            choices.append(Choice(format, size_bytes, cache(partial(encode, precision))))
    return [*choices, Choice(None, layer.array.nbytes, StoredWeight)]
