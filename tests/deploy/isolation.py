"""A network with loopback and nothing else, for programs that would otherwise reach outside addresses."""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def only_loopback():
    """Moves this thread, and so the threads and processes that it starts, into a new network namespace."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's network namespaces")
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open("rb") as outside:
        # Without the right to come back, the tests that follow would be left with no network.
        if libc.setns(outside.fileno(), CLONE_NEWNET) or libc.unshare(CLONE_NEWNET):
            pytest.skip(f"needs a network namespace, and so root: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0
