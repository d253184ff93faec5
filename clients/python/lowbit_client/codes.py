"""Marks arrays of quantized codes, so that they are never taken for the numbers that they stand for.

The mark is NumPy's dtype metadata. It follows an array through slicing, reshaping, copying and pickling,
and changes nothing else about it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lowbit_client.replies import Array

_KEY = "lowbit_codes"


def mark_codes(arrays: dict[str, Array], parameters: Mapping[str, Any]) -> dict[str, Array]:
    """Marks a reply's integer arrays with its parameters, if those name a quantized format."""
    format = parameters.get("format")
    if format is None or [array.dtype.name for array in arrays.values()] == [format]:  # a plain variable
        return arrays
    mark = {_KEY: dict(parameters)}
    return {
        name: array.view(np.dtype(array.dtype, metadata=mark)) if array.dtype.kind in "iu" else array
        for name, array in arrays.items()
    }


def parameters_of(value: object) -> dict[str, Any]:
    """The format and scale of marked codes, or of the first in a list. Empty for any other value."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        return dict((value.dtype.metadata or {}).get(_KEY, {}))
    return {}
