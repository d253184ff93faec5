"""Reads NumPy files, and never unpickles."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from lowbit.errors import InvalidInputError

BARE = ""
"""The name under which the one array of an .npy file is returned."""


def read_arrays(path: Path, wanted: list[str] | None = None) -> dict[str, np.ndarray]:
    """The arrays of an .npz or .npy file. If it has all of ``wanted``, the others are not even read."""
    name = path.name
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {BARE: loaded}
        with loaded:
            arrays = {}
            for key in wanted if wanted and set(wanted) <= set(loaded.files) else loaded.files:
                name = f"{key!r} in {path.name}"
                arrays[key] = np.asarray(loaded[key])
            return arrays
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise InvalidInputError(
                f"{name} holds Python objects, which lowbit never unpickles; save plain numeric arrays,"
                " with samples of different lengths padded or in files of their own."
            ) from error
        raise InvalidInputError(
            f"{name} is not a whole .npz or .npy file; save it with numpy.savez."
        ) from error
