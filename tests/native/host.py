"""Runs our operators in a process built from host.c."""

import os
import struct
import subprocess

import numpy as np

from lowbit.errors import InferenceError, ModelError

_REFUSALS = {"bad node": ModelError, "bad input": InferenceError}


def _encode(value):
    if isinstance(value, int):
        return struct.pack("Q", value)
    return _encode(value.encode() + b"\0") if isinstance(value, str) else _encode(len(value)) + value


def _attribute(value):
    if isinstance(value, str):
        return value
    return np.array(value, np.float32 if isinstance(value, float) else np.int64).tobytes()


class Host:
    """A sanitizer's report goes to the standard error, and ends the process."""

    def __init__(self, command, sanitizer_options=""):
        # Memory that is read before it is written holds floats near 3e38.
        options = f"malloc_fill_byte=127:max_malloc_fill_size={1 << 30}:{sanitizer_options}"
        self._command, self._environment = command, os.environ | {"ASAN_OPTIONS": options}
        self._start()

    def run(self, op_type, *inputs, threads=1, **attributes):
        """As the run_op fixture of tests/kernels."""
        if self._process.returncode is not None:  # An earlier test has already failed for that.
            self._start()
        fields = [op_type, threads, len(attributes)]
        for name, value in attributes.items():
            fields += [name, _attribute(value)]
        fields.append(len(inputs))
        for x in inputs:
            fields += [0] if x is None else [1, _attribute(x.shape), x.tobytes()]
        self._process.stdin.write(b"".join(map(_encode, fields)))
        self._process.stdin.flush()
        outcome, detail, data = self._read().decode(), self._read(), self._read()
        if outcome in _REFUSALS:
            raise _REFUSALS[outcome](detail.decode())
        return np.frombuffer(data, outcome).reshape(np.frombuffer(detail, np.int64))

    def close(self):
        """Leaks are found now."""
        self._process.communicate()
        assert self._process.returncode == 0

    def _start(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(self._command, env=self._environment, **pipes)
        self.isa = self._read().decode()

    def _read(self):
        size = self._process.stdout.read(8)
        assert size, f"The host ended with status {self._process.wait()}."
        return self._process.stdout.read(*struct.unpack("Q", size))
