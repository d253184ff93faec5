"""How things are kept in the data folder, which several servers may share and any may leave by kill -9.

A file changes only by rename, after its bytes are on disk. Locks are ``flock``, and die with their holder.
All of this blocks on the disk.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from lowbit.serving.errors import StorageError

FORMAT_VERSION = 1


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A small JSON file."""

    format_version: int = FORMAT_VERSION


_Kind = TypeVar("_Kind", bound=Record)


@contextlib.contextmanager
def storing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot store {what} in the data folder ({error.strerror or error}); make room there, or check"
            " --data-dir."
        ) from error


def read_record(path: Path, kind: type[_Kind]) -> _Kind:
    """A missing file reads as the defaults."""
    try:
        text = path.read_bytes()
        version = msgspec.json.decode(text, type=Record).format_version
        if version > FORMAT_VERSION:
            raise StorageError(
                f"{path} has format {version}, and this lowbit reads up to {FORMAT_VERSION}; upgrade lowbit."
            )
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError:
        return kind()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StorageError(f"Cannot read {path} ({error}); restore or delete it.") from error


def write_record(path: Path, record: Record) -> None:
    """The caller holds the folder's lock, so one name for the partial file will do and none pile up."""
    partial = path.with_name(".partial")
    partial.write_bytes(msgspec.json.encode(record))
    publish(partial, path)


def publish(written: Path, path: Path) -> None:
    flush(written)
    written.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        flush(folder.parent)


def lock_folder(folder: Path, mode: int = fcntl.LOCK_EX) -> BinaryIO:
    """Closing the result unlocks. With LOCK_NB, raises BlockingIOError if another holds the lock."""
    return _locked((folder / ".lock").open("a+b"), mode)


def hold(path: Path) -> BinaryIO:
    """Marks a file as in use, for every server, until the result is closed."""
    return _locked(path.open("rb"), fcntl.LOCK_SH)


def is_held(path: Path) -> bool:
    try:
        _locked(path.open("r+b"), fcntl.LOCK_EX | fcntl.LOCK_NB).close()  # NFS needs it writable
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _locked(file: BinaryIO, mode: int) -> BinaryIO:
    try:
        fcntl.flock(file, mode)
    except OSError:
        file.close()
        raise
    return file
