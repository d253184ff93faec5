"""Checks of a request's tensors that need neither the model nor their data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.serving.datatypes import DTYPES
from lowbit.serving.errors import TooLargeError
from lowbit.serving.settings import RequestLimits

_STRING_OVERHEAD_BYTES = 64
_REFUSED = ("classification", "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset")


def dtype_of(name: str, datatype: str) -> np.dtype:
    if (dtype := DTYPES.get(datatype)) is None:
        raise InvalidInputError(f"Input {name!r} has datatype {datatype!r}; use one of {list(DTYPES)}.")
    return dtype


def decoded_bytes(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    """The memory that a tensor takes once decoded."""
    return math.prod(shape) * _element_bytes(dtype)


def check_size(name: str, dtype: np.dtype, shape: tuple[int, ...], limits: RequestLimits) -> None:
    if len(shape) > limits.max_tensor_rank:
        raise InvalidInputError(
            f"Input {name!r} has {len(shape)} dimensions and the limit is {limits.max_tensor_rank};"
            " reshape it or raise --max-tensor-rank."
        )
    # Zeros are left out: an empty input's other sizes can still drive an operator's allocations.
    if math.prod(filter(None, shape)) * _element_bytes(dtype) > limits.max_tensor_bytes:
        raise TooLargeError(
            f"Input {name!r} of shape {list(shape)} is over the limit of {limits.max_tensor_bytes} bytes;"
            " split it or raise --max-tensor-bytes."
        )


def _element_bytes(dtype: np.dtype) -> int:
    return _STRING_OVERHEAD_BYTES if dtype.hasobject else dtype.itemsize


def refuse_extensions(tensor: str, parameters: Mapping[str, Any]) -> None:
    for name in _REFUSED:
        if parameters.get(name):
            raise InvalidInputError(
                f"Tensor {tensor!r} has the parameter {name}, which lowbit does not support; remove it."
            )
