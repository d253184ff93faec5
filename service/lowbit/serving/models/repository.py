"""The model repository: upload, load, unload and delete. Changes are stored, for replicas and restarts."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from lowbit.bundle.reader import open_bundle
from lowbit.serving.errors import ConflictError, NotFoundError, StorageError
from lowbit.serving.models.reconciler import Reconciler
from lowbit.serving.models.registry import Registry
from lowbit.serving.storage.discovery import Source, check_model_name
from lowbit.serving.storage.model_store import BundleFile, Listing, ModelState, ModelStore
from lowbit.serving.storage.variable_store import VariableStore

_log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.05


class Repository:
    def __init__(self, store: ModelStore, registry: Registry, data_dir: Path) -> None:
        self._store = store
        self._registry = registry
        self._data_dir = data_dir
        self._reconciler = Reconciler(registry)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._changes: defaultdict[str, int] = defaultdict(int)

    async def list_all(self) -> dict[str, Listing]:
        return await asyncio.to_thread(self._store.list_all)

    async def list_one(self, name: str) -> Listing:
        return await asyncio.to_thread(self._store.list_one, name)

    async def open_version(self, name: str, version: int) -> BinaryIO:
        """Opens the bundle that is being served, or else the version's file."""
        model = self._registry.loaded(name, version)
        path = model.bundle.path if model else _version_of(await self.list_one(name), version).source.path
        try:
            return path.open("rb")
        except OSError as error:
            raise NotFoundError(
                f"Cannot read version {version} of {name!r} ({error.strerror}); check its file."
            ) from error

    async def follow_disk(self) -> None:
        """Brings each model into line with the disk, unless it is being changed already."""
        changes = dict(self._changes)
        listings = await self.list_all()
        known = {model.name for model in self._registry.models()}
        known |= {name for name, _ in self._registry.failures}
        listings |= {name: Listing(name) for name in known - listings.keys()}
        await asyncio.gather(*(self._follow(each, changes.get(name, 0)) for name, each in listings.items()))

    async def load(self, name: str, version: int | None) -> None:
        """Loads and pins a version, or loads all and clears the pin. A failed default changes nothing."""
        async with self._changing(name) as listing:
            await self._reconciler.load(_version_of(listing, version or max(listing.versions)))
            unloaded = listing.state.unloaded - {version} if version else frozenset()
            self._reconciler.forget_failures(name)
            await self._commit(listing, replace(listing.state, pinned=version, unloaded=unloaded))

    async def unload(self, name: str, version: int | None) -> None:
        async with self._changing(name) as listing:
            chosen = {*listing.versions, *(model.version for model in self._registry.models(name))}
            if version is not None:
                if version not in chosen:
                    raise _no_version(listing, version)
                chosen = {version}
            state = listing.state
            pinned = None if state.pinned in chosen else state.pinned
            await self._commit(listing, replace(state, pinned=pinned, unloaded=state.unloaded | chosen))

    async def add(self, name: str, staged: Path) -> int:
        """Makes the bundle a loaded version, and returns its number. One that will not load is not kept."""
        digest = (await asyncio.to_thread(open_bundle, staged)).digest
        async with self._changing(name, create=True) as listing:
            twins = [number for number, file in listing.versions.items() if file.digest == digest]
            version = max(twins, default=listing.last_version + 1)
            state = listing.state
            state = replace(
                state, last_version=max(version, listing.last_version), unloaded=state.unloaded - {version}
            )

            def keep() -> Source:
                self._store.write_state(name, state)
                if twins and not listing.versions[version].uploaded:
                    return listing.versions[version].source
                return self._store.put(name, version, staged)  # over a twin too, which may be damaged

            await self._reconciler.apply(listing)  # another server may have pinned a version
            if not self._registry.serves(name, version, digest):
                await self._registry.load(Source(name, version, staged), keep)
                self._reconciler.forget_failures(name)
            return version

    async def delete(self, name: str, version: int) -> None:
        async with self._changing(name) as listing:
            file = _version_of(listing, version)
            if not file.uploaded:
                raise ConflictError(
                    f"Version {version} of {name!r} comes from a served path, which lowbit never changes;"
                    " unload it, or delete the file yourself."
                )
            if listing.state.pinned == version:
                raise ConflictError(
                    f"Version {version} of {name!r} is pinned; first load another, or unload this one."
                )
            await asyncio.to_thread(self._store.remove, file.source)
            await self._registry.unload(name, version)
            listing = await self.list_one(name)
            await self._reconciler.apply(listing)
            if file.digest and all(other.digest != file.digest for other in listing.versions.values()):
                await asyncio.to_thread(VariableStore(self._data_dir, name, file.digest).discard)

    async def _follow(self, listing: Listing, changes: int) -> None:
        name = listing.name
        if self._locks[name].locked() or self._changes[name] != changes:
            return  # the listing may be out of date
        try:
            async with self._locks[name]:
                self._changes[name] += 1
                await self._reconciler.apply(listing)
                if listing.last_version > listing.state.last_version:
                    await asyncio.to_thread(self._store.reserve_versions, name, listing.last_version)
        except Exception:
            _log.exception("Loading %r failed", name)
        finally:
            self._changes[name] += 1

    @contextlib.asynccontextmanager
    async def _changing(self, name: str, create: bool = False) -> AsyncIterator[Listing]:
        """Locks a model against other changes, here and on every other server, and yields its listing."""
        check_model_name(name)
        if not create:
            _require_versions(await self.list_one(name))  # before locking makes a folder for it
        async with self._locks[name]:
            while (lock := await asyncio.to_thread(self._store.try_lock, name)) is None:
                await asyncio.sleep(_LOCK_POLL_SECONDS)
            with lock:
                listing = await self.list_one(name)
                if listing.problem is not None:
                    raise StorageError(listing.problem)
                try:
                    yield listing if create else _require_versions(listing)
                finally:
                    self._changes[name] += 1

    async def _commit(self, listing: Listing, state: ModelState) -> None:
        try:
            state = replace(state, last_version=listing.last_version)
            await asyncio.to_thread(self._store.write_state, listing.name, state)
            listing = Listing(listing.name, listing.versions, state)
        finally:  # after a failed write, this undoes any load that was made for it
            await self._reconciler.apply(listing)


def _require_versions(listing: Listing) -> Listing:
    if not listing.versions:
        raise NotFoundError(f"There is no model {listing.name!r}; POST /v2/repository/index lists them.")
    return listing


def _version_of(listing: Listing, version: int) -> BundleFile:
    if version not in _require_versions(listing).versions:
        raise _no_version(listing, version)
    return listing.versions[version]


def _no_version(listing: Listing, version: int) -> NotFoundError:
    return NotFoundError(
        f"Model {listing.name!r} has no version {version}; it has {sorted(listing.versions)}."
    )
