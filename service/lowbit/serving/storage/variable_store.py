"""The written values of one model's variables, in ``variables/NAME/DIGEST/`` under the data folder.

``index.json`` names a file for each, laid out like the variable's bundle member. A file never changes.
Servers lock the files that their workers use, and the last to unlock a replaced one deletes it.
"""

import contextlib
import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from lowbit.serving.errors import StorageError
from lowbit.serving.storage import files, locks

_DELETED = "deleted"


class _Entry(msgspec.Struct, frozen=True):
    file: str
    sha256: str


class _Index(files.Record, frozen=True):
    values: dict[str, _Entry] = msgspec.field(default_factory=dict)


class VariableStore:
    """Its methods block on the disk; call them in a thread."""

    def __init__(self, data_dir: Path, model_name: str, digest: str) -> None:
        self._folder = data_dir.absolute() / "variables" / model_name / digest
        self._index_path = self._folder / "index.json"

    def write(self, name: str, stored: np.ndarray, scratch: Path) -> str:
        """Stores a value, and returns its revision."""
        entry = _Entry(f"{secrets.token_hex(8)}.bin", hashlib.sha256(stored.data).hexdigest())
        with files.storing(f"variable {name!r}"):
            (scratch / entry.file).write_bytes(stored.data)
            files.flush(scratch / entry.file)  # the slow part, outside the lock
            files.make_folder(self._folder)
            with locks.lock_folder(self._folder):
                values = {**self._read(), name: entry}
                files.publish(scratch / entry.file, self._folder / entry.file)
                files.write_record(self._index_path, _Index(values=values))
        return revision_of(entry.file)

    def reset(self, name: str) -> None:
        if name in self._read():
            with files.storing(f"variable {name!r}"), locks.lock_folder(self._folder):
                values = {other: entry for other, entry in self._read().items() if other != name}
                files.write_record(self._index_path, _Index(values=values))

    def hold_current(self, held: Mapping[str, BinaryIO]) -> dict[str, BinaryIO]:
        """Locks and verifies the current values' files. Those already in ``held`` are reused."""
        before = {name: Path(file.name) for name, file in held.items()}
        if self._paths(self._read()) == before:
            return dict(held)
        try:
            with contextlib.ExitStack() as on_failure:
                with locks.lock_folder(self._folder, shared=True):
                    entries = self._read()
                    paths = self._paths(entries)
                    kept = {name: value for name, value in held.items() if paths.get(name) == before[name]}
                    new = {
                        name: on_failure.enter_context(locks.hold(path))
                        for name, path in paths.items()
                        if name not in kept
                    }
                for name in new:
                    if files.sha256(paths[name]).hex() != entries[name].sha256:
                        raise self._damaged(f"{name!r} does not match its checksum")
                on_failure.pop_all()
        except OSError as error:
            raise self._damaged(str(error.strerror)) from error
        return kept | new

    def prune(self) -> None:
        with contextlib.suppress(OSError, StorageError), locks.lock_folder(self._folder):
            for path in set(self._folder.glob("*.bin")) - set(self._paths(self._read()).values()):
                if not locks.is_held(path):
                    path.unlink()

    def mark_deleted(self, deleted: bool) -> None:
        """Marks the values of a deleted version, which stay until its last job and request have ended."""
        with contextlib.suppress(OSError):
            if deleted:
                (self._folder / _DELETED).touch()
            else:
                (self._folder / _DELETED).unlink()

    def discard(self) -> None:
        """Forgets every value, unless a server still answers with one."""
        with contextlib.suppress(OSError), locks.lock_folder(self._folder):
            if not any(map(locks.is_held, self._folder.glob("*.bin"))):
                self._index_path.unlink(missing_ok=True)
                self.mark_deleted(False)
        self.prune()

    def _read(self) -> dict[str, _Entry]:
        return files.read_record(self._index_path, _Index).values

    def _paths(self, entries: Mapping[str, _Entry]) -> dict[str, Path]:
        return {name: self._folder / entry.file for name, entry in entries.items()}

    def _damaged(self, cause: str) -> StorageError:
        return StorageError(
            f"The written variables in {self._folder} cannot be used ({cause}); restore that folder, or"
            " delete it to go back to the compiled values."
        )


def revision_of(file_name: str) -> str:
    """The name by which callers know one written value. It is the same on every server."""
    return Path(file_name).stem


def marked_deleted(data_dir: Path) -> set[tuple[str, str]]:
    """The model names and digests whose values are waiting to be discarded."""
    return {(mark.parts[-3], mark.parts[-2]) for mark in data_dir.glob(f"variables/*/*/{_DELETED}")}
