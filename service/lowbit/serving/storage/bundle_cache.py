"""Private copies of the served bundles, named by digest, so that the originals can be overwritten safely.

Servers may share the folder. Each holds a shared lock on the copies it serves, and on the folder while it
adds one; pruning deletes only what it can lock exclusively.
"""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from lowbit.bundle.reader import Bundle, open_bundle
from lowbit.errors import BundleError
from lowbit.serving.errors import StorageError
from lowbit.serving.storage import locks


class BundleCache:
    """Its methods block on the disk; call them in a thread."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir.absolute() / "cache"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise StorageError(
                f"The data folder {data_dir} is not writable ({error.strerror}); choose another --data-dir."
            ) from error

    def acquire(self, source: Path) -> tuple[Bundle, BinaryIO]:
        """Returns a verified copy, and a lock that keeps it from being pruned until it is closed."""
        digest = open_bundle(source, verify=False).digest
        try:
            with locks.lock_folder(self._folder, shared=True):
                bundle = self._find(digest) or self._copy(source)
                return bundle, locks.hold(bundle.path)
        except OSError as error:
            raise StorageError(
                f"Cannot copy {source.name} into the data folder ({error.strerror}); make room there or"
                " choose another with --data-dir."
            ) from error

    def unused(self) -> set[str]:
        """The digests of the copies that no server holds. Deletes what an interrupted copy left behind."""
        with contextlib.suppress(OSError), locks.lock_folder(self._folder, wait=False):
            for partial in self._folder.glob(".partial-*"):
                shutil.rmtree(partial, ignore_errors=True)
        found = set()
        for path in self._folder.glob("*.lowbit"):
            with contextlib.suppress(OSError):
                if not locks.is_held(path):
                    found.add(path.stem)
        return found

    def prune(self, digests: Iterable[str]) -> None:
        """Deletes those of these copies that no server holds. Does nothing while a server adds one."""
        with contextlib.suppress(OSError), locks.lock_folder(self._folder, wait=False):
            for path in map(self.path, digests):
                with contextlib.suppress(OSError):
                    if not locks.is_held(path):
                        path.unlink()

    def path(self, digest: str) -> Path:
        return self._folder / f"{digest}.lowbit"

    def _find(self, digest: str) -> Bundle | None:
        with contextlib.suppress(BundleError):
            if (bundle := open_bundle(self.path(digest))).digest == digest:
                return bundle
        return None

    def _copy(self, source: Path) -> Bundle:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self._folder) as folder:
            partial = Path(shutil.copyfile(source, Path(folder, source.name)))  # errors name the user's file
            bundle = open_bundle(partial)
            path = self.path(bundle.digest)
            if existing := self._find(bundle.digest):  # added meanwhile, and perhaps locked
                return existing
            return dataclasses.replace(bundle, path=partial.replace(path))
