"""The casts that the tensor routes offer, by format. To add one, add it to ``CASTS``."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.formats.casts import int8
from lowbit.formats.casts.fp8 import FP8_FORMATS, fp8_format, from_fp8, to_fp8
from lowbit.formats.casts.groups import group_dequantize, group_quantize


@dataclass(frozen=True)
class Cast:
    name: str
    family: str
    tensors: tuple[str, ...]
    """What ``encode`` returns and ``decode`` takes. The first holds the codes."""
    encode: Callable[..., tuple[np.ndarray, ...]]
    decode: Callable[..., np.ndarray]
    encode_options: tuple[str, ...] = ()
    decode_options: tuple[str, ...] = ()
    decoded_type: type[np.floating[Any]] = np.float32
    """Unless the option ``dtype`` says otherwise."""
    codes_per_element: int = 1


def _fp8(name: str) -> Cast:
    return Cast(
        name,
        "fp8",
        ("x",),
        lambda x, **options: (to_fp8(x, name, **options).view(np.uint8),),
        partial(from_fp8, dtype=np.float32, format=name),
        ("log2_scale", "nan_on_overflow"),
        ("log2_scale", "dtype"),
    )


_INTEGER_CASTS = (
    Cast(int8.NAME, int8.NAME, ("codes", "scale"), int8.to_int8, int8.from_int8),
    Cast(
        "int4",
        "int4",
        ("packed", "scale", "bias"),
        group_quantize,
        group_dequantize,
        encode_options=("group_size",),
        decoded_type=np.float16,
        codes_per_element=4,
    ),
)
CASTS = {cast.name: cast for cast in (*map(_fp8, FP8_FORMATS), *_INTEGER_CASTS)}
DEFAULT_CAST = CASTS["e4m3fnuz"]


def find_cast(name: Any) -> Cast:
    """Looks a cast up by its format's name or alias."""
    if isinstance(name, str) and name in CASTS:
        return CASTS[name]
    try:
        return CASTS[fp8_format(name).name]
    except InvalidInputError as error:
        others = " or ".join(cast.name for cast in _INTEGER_CASTS)
        raise InvalidInputError(f"{str(error).removesuffix('.')}, {others}.") from None


def cast_implied_by(tensors: Collection[str]) -> Cast:
    """The cast whose codes are among these tensors, or else the default."""
    return next((cast for cast in _INTEGER_CASTS if cast.tensors[0] in tensors), DEFAULT_CAST)
