"""Raises an older model to the first opset that has Gelu. A newer one is left as it is."""

import onnx_ir as ir
from onnxscript import version_converter

from lowbit.compiler.graph import opset
from lowbit.errors import ModelError

TARGET_OPSET = 20


def run(model: ir.Model) -> None:
    if not 0 < (before := opset(model)) < TARGET_OPSET:
        return
    version_converter.convert_version(model, TARGET_OPSET, fallback=True)
    if opset(model) != TARGET_OPSET:
        raise ModelError(f"ONNX cannot convert this model from opset {before}")
