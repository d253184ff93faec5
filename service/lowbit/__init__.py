"""Compile ONNX models to fp16, fp8, int8 or int4 bundles, and run them from the compressed bytes.

The names in ``__all__`` are the public Python API. Every other name is private.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this at its first import, and uploads telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from lowbit.compiler.pipeline import compile
    from lowbit.errors import LowbitError
    from lowbit.formats.casts.fp8 import from_fp8, to_fp8
    from lowbit.formats.casts.groups import group_dequantize, group_quantize
    from lowbit.formats.casts.int8 import from_int8, to_int8
    from lowbit.formats.casts.scale import select_scale
    from lowbit.runtime.runner import Runner

__all__ = [
    "LowbitError",
    "Runner",
    "compile",
    "from_fp8",
    "from_int8",
    "group_dequantize",
    "group_quantize",
    "select_scale",
    "to_fp8",
    "to_int8",
]

# Imported on first use, so that a worker never loads the compiler.
_HOMES = {
    "LowbitError": "errors",
    "Runner": "runtime.runner",
    "compile": "compiler.pipeline",
    "from_fp8": "formats.casts.fp8",
    "from_int8": "formats.casts.int8",
    "group_dequantize": "formats.casts.groups",
    "group_quantize": "formats.casts.groups",
    "select_scale": "formats.casts.scale",
    "to_fp8": "formats.casts.fp8",
    "to_int8": "formats.casts.int8",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowbit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lowbit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
