"""Our declarations of ONNX Runtime's C API against its own header."""

import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "service/lowbit/kernels/native"


def test_our_binding_agrees_with_the_real_header(headers):
    real = next(headers.rglob("onnxruntime_c_api.h")).parent
    command = ["cc", "-fsyntax-only", "-isystem", real, "-I", NATIVE, HERE / "slots.c"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
