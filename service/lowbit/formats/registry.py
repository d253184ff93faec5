"""The list of weight formats. To add one, write its class and add it to ``FORMATS``."""

from lowbit.errors import InvalidInputError
from lowbit.formats.base import Format
from lowbit.formats.casts.fp8 import FP8_FORMATS
from lowbit.formats.fp8 import Fp8
from lowbit.formats.fp16 import Fp16
from lowbit.formats.fp32 import Fp32
from lowbit.formats.int4 import Int4
from lowbit.formats.int8 import Int8

FORMATS: tuple[Format, ...] = (
    Int4(),
    Int8(),
    *map(Fp8, FP8_FORMATS.values()),
    Fp16(),
)
"""Narrowest first. A layer is widened to the first of each width, and a precision defaults to its first."""

UNCOMPRESSED_FORMAT = Fp32()
UNCOMPRESSED = UNCOMPRESSED_FORMAT.precision
DEFAULT_PRECISION = Fp16.precision
PRECISIONS = (*dict.fromkeys(each.precision for each in FORMATS), UNCOMPRESSED)
TIED_TABLE_FORMAT = next(each for each in FORMATS if each.suits_tied_tables)
_BY_NAME = {each.name: each for each in (*FORMATS, UNCOMPRESSED_FORMAT)}


def find_format(name: str, group_size: int = 0) -> Format:
    """The format that a bundle names."""
    if name not in _BY_NAME:
        raise InvalidInputError(f"there is no weight format {name!r}")
    return _BY_NAME[name].with_group_size(group_size)


def formats_for(precision: str, group_size: int, preferred: str | None = None) -> list[Format]:
    """A precision's format named ``preferred``, or else those to choose among, with the default first."""
    family = [each.with_group_size(group_size) for each in FORMATS if each.precision == precision]
    return [each for each in family if each.name == preferred] or [each for each in family if each.by_default]


def widening(precision: str) -> tuple[str, ...]:
    """A precision, then each next wider one that still compresses."""
    steps = [each for each in FORMATS if each.precision == precision][:1]
    for each in FORMATS:
        if steps and each.bits > steps[-1].bits:
            steps.append(each)
    return tuple(each.precision for each in steps)
