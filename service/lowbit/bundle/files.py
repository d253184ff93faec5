"""Writes a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lowbit.errors import InvalidInputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of ``path`` by rename if the block ends without an error."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def derived_file(path: Path, bundle_path: Path) -> Iterator[BinaryIO]:
    """As ``replacing``, for a file that a user named and that is made from a bundle."""
    try:
        if path.exists() and path.samefile(bundle_path):
            raise InvalidInputError(f"{path} is the bundle itself; write to another path.")
        if path.exists() and not path.is_file():
            raise InvalidInputError(f"{path} is a folder or a device; name a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from error
