"""File locks between the servers that share a data folder. They are ``flock``, and end with their holder.

Many are shared locks on a data file itself, which mark it as in use; the filelock package has none such.
Each function returns an open file, and closing it unlocks.
"""

import contextlib
import fcntl
from pathlib import Path
from typing import BinaryIO

FOLDER_LOCK = ".lock"


def lock_folder(folder: Path, *, shared: bool = False, wait: bool = True) -> BinaryIO:
    """Without ``wait``, raises BlockingIOError if another holds the lock."""
    return _lock((folder / FOLDER_LOCK).open("a+b"), shared, wait)


def hold(path: Path) -> BinaryIO:
    """Marks a file as in use, so that no server deletes it."""
    return _lock(path.open("rb"), shared=True, wait=True)


def is_held(path: Path) -> bool:
    try:
        with contextlib.suppress(FileNotFoundError):
            _lock(path.open("r+b"), shared=False, wait=False).close()  # NFS needs it writable
    except BlockingIOError:
        return True
    return False


def _lock(file: BinaryIO, shared: bool, wait: bool) -> BinaryIO:
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        file.close()
        raise
    return file
