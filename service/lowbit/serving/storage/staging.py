"""Temporary folders in the data folder, for files being written. Those of a killed server are deleted."""

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from lowbit.serving.storage.files import make_folder, storing
from lowbit.serving.storage.locks import FOLDER_LOCK, is_held, lock_folder


class Staging:
    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir.absolute() / "staging"

    @contextlib.asynccontextmanager
    async def folder(self) -> AsyncIterator[Path]:
        """A new folder, locked during the block and deleted after it. Move it or its files to keep them."""
        path, lock = await asyncio.to_thread(self._create)
        with lock:
            try:
                yield path
            finally:
                await asyncio.to_thread(shutil.rmtree, path, ignore_errors=True)

    def sweep(self) -> None:
        with contextlib.suppress(OSError), lock_folder(self._root):
            for folder in unused_folders(self._root):
                shutil.rmtree(folder, ignore_errors=True)

    def _create(self) -> tuple[Path, BinaryIO]:
        self.sweep()
        with storing("a new file"):
            make_folder(self._root)
            with lock_folder(self._root, shared=True):  # or a sweep could come between the next steps
                path = self._root / secrets.token_hex(8)
                path.mkdir()
                return path, lock_folder(path)


def unused_folders(root: Path) -> list[Path]:
    return [folder for folder in root.glob("[!.]*") if not is_held(folder / FOLDER_LOCK)]
