"""Every test of tests/kernels that runs an operator, again on each instruction set under sanitizers."""

import importlib
import inspect
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

for path in sorted(Path(__file__).parents[1].glob("kernels/test_*.py")):
    for name, function in vars(importlib.import_module(f"kernels.{path.stem}")).items():
        if name.startswith("test_") and "run_op" in inspect.signature(function).parameters:
            globals()[f"{path.stem}_{name.removeprefix('test_')}"] = function
