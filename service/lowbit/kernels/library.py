"""Finds the native library, and asks it which instruction set it uses."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import lowbit.kernels
from lowbit.errors import InvalidInputError, LowbitError

DOMAIN = "ai.lowbit"
_FILE_NAME = "liblowbit_kernels.so"


@functools.cache
def library_path() -> Path:
    # An editable install keeps the built library apart from the source; the package's path lists both.
    for folder in lowbit.kernels.__path__:
        if (path := Path(folder, _FILE_NAME)).is_file():
            return path
    raise LowbitError("lowbit's kernels have not been built; install the package with pip.")


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    library.lowbit_active_isa.restype = ctypes.c_char_p
    library.lowbit_supported_isa.restype = ctypes.c_char_p
    library.lowbit_supported_isa.argtypes = library.lowbit_use_helpers.argtypes = [ctypes.c_size_t]
    return library


def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""
    names = map(_library().lowbit_supported_isa, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def active_isa() -> str:
    """The instruction set in use: the best, unless LOWBIT_ISA named another when this was first called."""
    name: bytes | None = _library().lowbit_active_isa()
    if name is None:
        raise InvalidInputError(
            f"LOWBIT_ISA is {os.environ.get('LOWBIT_ISA')!r}, but this CPU runs {supported_isas()};"
            " name one of those or unset it."
        )
    return name.decode()


@contextlib.contextmanager
def helper_threads(count: int) -> Iterator[None]:
    """Lends our operators ``count`` more threads. In the block, only this thread may run a model."""
    _library().lowbit_use_helpers(count)
    try:
        yield
    finally:
        _library().lowbit_use_helpers(0)
