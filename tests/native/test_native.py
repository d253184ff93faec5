"""The kernels where ONNX Runtime cannot take them: under sanitizers, and on emulated CPUs.

`make test-native` fetches the headers into the prefix that LOWBIT_TEST_HEADERS names.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from lowbit.kernels.library import supported_isas

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "service/lowbit/kernels/native"


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, *definitions):
    run("cmake", "-S", HERE, "-B", folder, "-DLOWBIT_WERROR=ON", *(f"-D{each}" for each in definitions))
    run("cmake", "--build", folder, "--parallel", "2")
    return folder / "check"


@pytest.fixture
def headers():
    if "LOWBIT_TEST_HEADERS" not in os.environ:
        pytest.skip("needs the headers that `make test-native` fetches")
    return Path(os.environ["LOWBIT_TEST_HEADERS"], "include")


def test_our_binding_agrees_with_the_real_header(headers):
    real = next(headers.rglob("onnxruntime_c_api.h")).parent
    assert run("cc", "-fsyntax-only", "-isystem", real, "-I", NATIVE, HERE / "slots.c") == ""


def test_every_path_of_this_cpu_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    check = build(tmp_path, "CMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all")
    for isa in supported_isas():
        assert run(check, "300", LOWBIT_ISA=isa) == f"{isa} passed 300 trials\n"


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
def test_arm_under_qemu_with_and_without_dot_product(tmp_path):
    check = build(
        tmp_path,
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
        "CMAKE_EXE_LINKER_FLAGS=-static",
    )
    assert run("qemu-aarch64", "-cpu", "max", check, "120") == "neon passed 120 trials\n"
    assert run("qemu-aarch64", "-cpu", "cortex-a53", check, "30") == "portable passed 30 trials\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="an x86 path")
def test_avx512_on_portable_intrinsics(tmp_path, headers):
    dispatch = tmp_path / "dispatch.c"
    dispatch.write_text(
        '#include "isa/isa.h"\nextern const lb_isa lb_isa_avx512;\n'
        "const lb_isa *lb_active_isa(void) { return &lb_isa_avx512; }\n"
    )
    sources = [
        HERE / "check.c",
        dispatch,
        *(NATIVE / f"{name}.c" for name in ("isa/avx512", "gemm/gemm", "formats")),
    ]
    flags = [
        "-O1",
        "-w",
        "-fno-strict-aliasing",
        "-DSIMDE_NO_INLINE",
        "-I",
        HERE / "simde",
        "-I",
        headers,
        "-I",
        NATIVE,
    ]
    run("cc", *flags, *sources, "-lm", "-o", tmp_path / "check")
    assert run(tmp_path / "check", "120") == "avx512 passed 120 trials\n"
