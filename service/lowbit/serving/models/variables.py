"""One served version's variables: which values its workers use, and reading and replacing them."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from lowbit.bundle.manifest import VariableSpec
from lowbit.bundle.reader import Bundle
from lowbit.bundle.variables import Value, load_value, store_value
from lowbit.serving.errors import NotFoundError, StorageError
from lowbit.serving.storage.threads import in_disk_thread
from lowbit.serving.storage.variable_store import VariableStore, revision_of
from lowbit.workers.placement import locate
from lowbit.workers.pool import Pool

COMPILED = "compiled"
"""The revision of a variable that holds its compiled value."""


class ModelVariables:
    def __init__(self, bundle: Bundle, store: VariableStore, pool: Pool) -> None:
        self.specs = {spec.name: spec for spec in bundle.manifest.variables}
        self._bundle = bundle
        self._store = store
        self._pool = pool
        self._held: dict[str, BinaryIO] = {}
        self._switching = asyncio.Lock()
        self._closed = False

    def spec(self, name: str) -> VariableSpec:
        if name not in self.specs:
            raise NotFoundError(
                f"The model has no variable {name!r}; it has {list(self.specs)}. To make a weight a"
                " variable, compile the model with --variable NAME."
            )
        return self.specs[name]

    def revision(self, name: str) -> str:
        return revision_of(self._held[name].name) if name in self._held else COMPILED

    def revisions(self, files: Mapping[str, str]) -> dict[str, str]:
        """Every variable's revision, for a worker that has these files of written values."""
        return {name: revision_of(files[name]) if name in files else COMPILED for name in self.specs}

    async def read(self, spec: VariableSpec) -> Value:
        written = self._held.get(spec.name)
        # A mapping of its own, made before any await: it outlives a write, and leaves nothing resident.
        try:
            stored = locate(self._bundle, spec, written.name if written else None).map()
        except OSError as error:
            raise StorageError(
                f"Cannot read variable {spec.name!r} from the data folder ({error.strerror}); write it again."
            ) from error
        return await asyncio.to_thread(load_value, spec, stored)

    async def write(self, spec: VariableSpec, value: Value, scratch: Path) -> str:
        """Stores a value, and returns its revision. Workers see a write or a reset only after ``refresh``."""
        return await asyncio.to_thread(
            lambda: self._store.write(spec.name, store_value(spec, value), scratch)
        )

    async def reset(self, spec: VariableSpec) -> None:
        await asyncio.to_thread(self._store.reset, spec.name)

    async def refresh(self) -> None:
        """Switches every worker to the values that any server stored before this call."""
        async with self._switching:
            if self._closed or not self.specs:
                return
            current = await in_disk_thread(self._store.hold_current, self._held)
            if current != self._held:
                before, self._held = self._held, current
                await self._pool.use_variables({name: value.name for name, value in current.items()})
                for name, value in before.items():
                    if current.get(name) is not value:
                        value.close()
                await in_disk_thread(self._store.prune)

    async def close(self) -> None:
        async with self._switching:
            self._closed = True
            for value in self._held.values():
                value.close()
