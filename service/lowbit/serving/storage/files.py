"""Crash-safe files in the data folder, which several servers may share.

A file changes only by rename, after its bytes are on disk. Every function blocks.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec

from lowbit.serving.errors import StorageError


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """A small JSON file."""

    NEWEST_FORMAT: ClassVar[int] = 1
    format_version: int = 1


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
    """Reads a record. A missing file gives the defaults."""
    try:
        text = path.read_bytes()
        version = msgspec.json.decode(text, type=Record).format_version
        if version > kind.NEWEST_FORMAT:
            raise StorageError(
                f"{path} has format {version}, and this lowbit reads up to {kind.NEWEST_FORMAT};"
                " upgrade lowbit."
            )
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError:
        return kind()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StorageError(f"Cannot read {path} ({error}); restore or delete it.") from error


def write_record(path: Path, record: Record) -> None:
    """Replaces a record atomically. The caller must hold the folder's lock, as the partial file is shared."""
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


def sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
