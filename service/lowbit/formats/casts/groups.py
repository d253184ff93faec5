"""4-bit groups: runs of values that share a float16 scale and bias, and decode as `code * scale + bias`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowbit.errors import InvalidInputError
from lowbit.formats.casts.arguments import Floats, as_codes, as_floats, as_integer

Halves = NDArray[np.float16]

LARGEST_CODE = 15
_NIBBLE_SHIFTS = (12, 8, 4, 0)  # The first of four codes is in the top nibble.


def group_quantize(x: ArrayLike, group_size: int = 64) -> tuple[NDArray[np.uint16], Halves, Halves]:
    """Compress a matrix to 4 bits in groups along its rows, giving `packed`, `scale` and `bias`.

    `packed` has shape (rows, groups, group_size / 4), and `scale` and `bias` (rows, groups, 1).
    """
    matrix, group_size = as_floats(x, "x"), as_integer(group_size, "group_size")
    if group_size <= 0 or group_size % 4:
        raise InvalidInputError(f"group_size is {group_size}; use a positive multiple of 4.")
    if matrix.ndim != 2:
        raise InvalidInputError(f"x has shape {matrix.shape}; reshape it to a matrix of rows and columns.")
    rows, columns = matrix.shape
    if columns < group_size or columns % group_size:
        raise InvalidInputError(
            f"x has {columns} columns, which do not split into groups of {group_size}; "
            "pad it or choose another group_size."
        )
    groups = matrix.reshape(rows, columns // group_size, group_size)
    scale, bias = group_ranges(groups)
    return pack_codes(group_codes(groups, scale, bias)), scale, bias


def group_dequantize(packed: ArrayLike, scale: ArrayLike, bias: ArrayLike) -> Halves:
    """Decode what `group_quantize` gave to a float16 matrix, rounding after the multiply and the add."""
    words = as_codes(packed, np.uint16, "packed")
    if words.ndim != 3:
        raise InvalidInputError(f"packed has shape {words.shape}; pass (rows, groups, group_size / 4).")
    rows, groups, words_per_group = words.shape
    scales = _per_group(scale, (rows, groups, 1), "scale")
    biases = _per_group(bias, (rows, groups, 1), "bias")
    values = _decode(unpack_codes(words), scales, biases)
    if not np.isfinite(values).all():
        raise InvalidInputError("scale and bias decode to values beyond float16; pass smaller ones.")
    return values.reshape(rows, groups * words_per_group * 4)


def group_ranges(groups: Floats) -> tuple[Halves, Halves]:
    """The scale and bias of each group along the last axis, which they keep with a length of 1."""
    with np.errstate(all="ignore"):
        low = groups.min(axis=-1, keepdims=True).astype(np.float64)
        high = groups.max(axis=-1, keepdims=True).astype(np.float64)
        scale, bias = ((high - low) / LARGEST_CODE).astype(np.float16), low.astype(np.float16)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InvalidInputError("The values include NaN or infinity; remove or replace those.")
    overflows = ~np.isfinite(_decode(np.array(LARGEST_CODE, np.uint8), scale, bias))
    if overflows.any():
        raise InvalidInputError(
            f"A group runs from {low[overflows][0]:g} to {high[overflows][0]:g}, "
            "a range that float16 cannot hold; scale the values down."
        )
    return scale, bias


def group_codes(groups: Floats, scale: Halves, bias: Halves) -> NDArray[np.uint8]:
    """The nearest code, ties to even, of each value. `scale` and `bias` broadcast against `groups`."""
    # Dividing by infinity gives a constant group the code 0.
    divisor = np.where(scale == 0, np.inf, scale.astype(np.float64))
    codes = np.empty(groups.shape, np.uint8)
    # float32 would misplace values near a tie. Pieces keep the float64 temporaries in cache.
    with np.nditer(
        [groups, divisor, bias.astype(np.float64), codes],
        flags=["buffered", "external_loop", "zerosize_ok"],
        op_flags=[["readonly"], ["readonly"], ["readonly"], ["writeonly"]],
        op_dtypes=["f8", "f8", "f8", "u1"],
        buffersize=1 << 14,
    ) as pieces:
        for values, step, low, out in pieces:
            out[...] = np.rint((values - low) / step).clip(0, LARGEST_CODE)
    return codes


def pack_codes(codes: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """Pack each four codes along the last axis into one word."""
    packed = np.zeros((*codes.shape[:-1], codes.shape[-1] // 4), np.uint16)
    for position, shift in enumerate(_NIBBLE_SHIFTS):
        packed |= codes[..., position::4].astype(np.uint16) << shift
    return packed


def unpack_codes(packed: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """The inverse of `pack_codes`."""
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * 4), np.uint8)
    for position, shift in enumerate(_NIBBLE_SHIFTS):
        codes[..., position::4] = (packed >> shift) & LARGEST_CODE
    return codes


def _decode(codes: NDArray[np.uint8], scale: Halves, bias: Halves) -> Halves:
    with np.errstate(all="ignore"):
        return codes.astype(np.float16) * scale + bias


def _per_group(x: ArrayLike, shape: tuple[int, int, int], name: str) -> Halves:
    with np.errstate(all="ignore"):
        values = as_floats(x, name).astype(np.float16, copy=False)
    if values.shape != shape:
        raise InvalidInputError(f"{name} has shape {values.shape}; pass {shape}, to match packed.")
    if not np.isfinite(values).all():
        raise InvalidInputError(f"{name} holds NaN or infinity as float16; pass finite values.")
    return values
