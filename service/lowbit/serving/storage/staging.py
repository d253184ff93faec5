"""Folders for what is still being written. Those of a server that was killed are swept away."""

import asyncio
import contextlib
import fcntl
import secrets
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from lowbit.serving.storage.files import is_held, lock_folder, make_folder, storing


class Staging:
    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir.absolute() / "staging"

    @contextlib.asynccontextmanager
    async def folder(self) -> AsyncIterator[Path]:
        """Move out what should stay. The folder itself may be moved, and counts as in use until the end."""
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
            with lock_folder(self._root, fcntl.LOCK_SH):  # or a sweep could come between the next steps
                path = self._root / secrets.token_hex(8)
                path.mkdir()
                return path, lock_folder(path)


def unused_folders(root: Path) -> list[Path]:
    return [folder for folder in root.glob("[!.]*") if not is_held(folder / ".lock")]
