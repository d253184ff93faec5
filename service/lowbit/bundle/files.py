"""Checks the paths that users give, and writes files atomically."""

import errno
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lowbit.errors import InvalidInputError


def user_path(name: str | os.PathLike[str]) -> Path:
    """The path with ``~`` expanded. Refuses a name that no file could have."""
    path = Path(name)
    with suppress(RuntimeError):  # No user has that name, so the ~ is part of a file's.
        path = path.expanduser()
    try:
        path.lstat()
    except ValueError as error:
        raise InvalidInputError(f"{str(path)!r} is not a valid path ({error}).") from error
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise InvalidInputError(f"The path {path!s:.60}... is too long; shorten it.") from error
        if isinstance(error, PermissionError):
            raise InvalidInputError(f"Cannot use {path}: {error.strerror}.") from error
    return path


def check_replaceable(path: Path, inputs: Mapping[Path, str]) -> None:
    """Refuses to overwrite a folder, a device or one of ``inputs``, a map from paths to descriptions."""
    if not path.exists():
        return
    if not path.is_file():
        raise InvalidInputError(f"{path} is a folder or a device; name a file.")
    for each, meaning in inputs.items():
        if each.exists() and path.samefile(each):
            raise InvalidInputError(f"{path} is {meaning}; write to another path.")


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
    """Like ``replacing``, for an export or a report page. It never overwrites the bundle itself."""
    try:
        check_replaceable(path, {bundle_path: "the bundle itself"})
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from error
