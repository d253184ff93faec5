"""Builds the operators for each instruction set under sanitizers, and emulates those that this CPU lacks."""

import functools
import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from lowbit.kernels.library import supported_isas
from native.host import Host

X86_ISAS = ["avx2", "avxvnni", "avx512bw", "avx512"] if platform.machine() == "x86_64" else []
ARM_COMPILER = "aarch64-linux-gnu-gcc"
# The 39-bit address space keeps qemu's record of AddressSanitizer's shadow memory small.
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-R", str(1 << 39), "-cpu"]


def _headers():
    if "LOWBIT_TEST_HEADERS" not in os.environ:
        pytest.skip("needs the headers that `make test-native` fetches")
    return Path(os.environ["LOWBIT_TEST_HEADERS"], "include").resolve()


@pytest.fixture
def headers():
    return _headers()


@pytest.fixture(scope="session")
def start_host(pytestconfig):
    """Starts a host for an instruction set. Builds are kept in pytest's cache and brought up to date."""

    @functools.cache
    def build(name, *definitions):
        folder = pytestconfig.cache.mkdir(f"native-{name}")
        options = [f"-D{each}" for each in ("LOWBIT_WERROR=ON", *definitions)]
        subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
        return folder / "host"

    def start(isa, arm_cpu="max"):
        if isa in supported_isas():
            return Host([build(isa, f"ISA={isa}")])
        if isa != "neon":
            return Host([build(f"{isa}-emulated", f"ISA={isa}", f"SIMDE={_headers()}")])
        if not (shutil.which(ARM_COMPILER) and shutil.which(QEMU[0])):
            pytest.skip("needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
        system = ["CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64"]
        program = build("arm", *system, f"CMAKE_C_COMPILER={ARM_COMPILER}")
        return Host([*QEMU, arm_cpu, program], "detect_leaks=0")  # qemu cannot trace threads.

    return start


@pytest.fixture(scope="session", params=["portable", *X86_ISAS, "neon"])
def host(request, start_host):
    host = start_host(request.param)
    assert host.isa == request.param
    yield host
    host.close()


@pytest.fixture
def run_op(host):
    return host.run


@pytest.fixture
def rng():
    return np.random.default_rng(0)
