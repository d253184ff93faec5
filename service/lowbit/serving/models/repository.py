"""The model repository: upload, load, unload and delete. Changes are stored, for replicas and restarts."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from lowbit.bundle.manifest import Manifest
from lowbit.bundle.reader import open_bundle
from lowbit.errors import LowbitError
from lowbit.serving.background import Background
from lowbit.serving.errors import ConflictError, NotFoundError, NotReadyError, StorageError
from lowbit.serving.models.compatibility import breaking_change
from lowbit.serving.models.reconciler import Reconciler
from lowbit.serving.models.registry import Registry
from lowbit.serving.storage.discovery import Source, check_model_name
from lowbit.serving.storage.model_store import BundleFile, Listing, ModelState, ModelStore
from lowbit.serving.storage.threads import Scanner, in_disk_thread
from lowbit.serving.storage.variable_store import VariableStore, marked_deleted
from lowbit.serving.telemetry.audit import log_change

_log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.05
_SCAN_SECONDS = 30.0


class Repository:
    def __init__(self, store: ModelStore, registry: Registry, data_dir: Path, background: Background) -> None:
        self._store = store
        self._registry = registry
        self._data_dir = data_dir
        self._background = background
        self._reconciler = Reconciler(registry)
        self._scan = Scanner(store.list_all)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._changes: defaultdict[str, int] = defaultdict(int)

    async def list_all(self) -> dict[str, Listing]:
        try:
            return await asyncio.wait_for(self._scan(), _SCAN_SECONDS)
        except TimeoutError:
            raise NotReadyError(
                f"Listing the models took over {_SCAN_SECONDS:g} s; check the volumes of the served paths and"
                " the data folder."
            ) from None

    async def list_one(self, name: str) -> Listing:
        return (await self.list_all()).get(name) or Listing(name)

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

    async def follow_disk(self) -> asyncio.Task[None]:
        """Scans the disk. The returned task brings each model into line, unless it is being changed."""
        changes = dict(self._changes)
        listings = await self._scan()
        known = {model.name for model in self._registry.models()}
        known |= {name for name, _ in self._registry.failures}
        listings = {name: Listing(name) for name in known} | listings

        async def follow_all() -> None:
            await asyncio.gather(
                *(self._follow(each, changes.get(name, 0)) for name, each in listings.items())
            )

        return self._background.spawn("watch", follow_all())

    async def load(self, name: str, version: int | None) -> None:
        """Loads and pins a version, or loads all and clears the pin. A failed default changes nothing."""
        async with self._changing(name) as listing:
            state = listing.state
            default = version or max(listing.versions.keys() - state.staged.keys() or listing.versions)
            await self._reconciler.load(_version_of(listing, default))
            unloaded = state.unloaded - {version} if version else frozenset()
            self._reconciler.forget_failures(name)
            state = replace(state.without_staged(version), pinned=version, unloaded=unloaded)
            if version:
                await self._commit(listing, state, "pin", f"Pinned {name!r} to version {version}", version)
            else:
                await self._commit(
                    listing, state, "load", f"Loaded every version of {name!r}, with no pin", None
                )

    async def unload(self, name: str, version: int | None) -> None:
        async with self._changing(name) as listing:
            chosen = {*listing.versions, *(model.version for model in self._registry.models(name))}
            pinned = None
            if version is not None:
                if version not in chosen:
                    raise _no_version(listing, version)
                _refuse_if_pinned(listing, version)
                chosen, pinned = {version}, listing.state.pinned
            state = replace(listing.state, pinned=pinned, unloaded=listing.state.unloaded | chosen)
            message = f"Unloaded {f'version {version}' if version else 'every version'} of {name!r}"
            await self._commit(listing, state, "unload", message, version)

    async def add(self, name: str, path: Path, default: bool | None) -> tuple[int, str | None]:
        """Makes the bundle a loaded version. Returns its number and, if it is staged, the reason.

        One that will not load is not kept. Without ``default``, it is staged only if it would break the
        callers of the present default.
        """
        bundle = await asyncio.to_thread(open_bundle, path)
        async with self._changing(name, create=True) as listing:
            await self._discard_variables(listing)
            await self._reconciler.apply(listing)  # another server may have pinned a version
            twins = [number for number, file in listing.versions.items() if file.digest == bundle.digest]
            version = max(twins, default=listing.last_version + 1)
            state = listing.state
            if version not in listing.wanted:
                state = replace(state.without_staged(version), unloaded=state.unloaded - {version})
                if reason := self._reason_to_stage(name, bundle.manifest, default):
                    state = replace(state, staged=state.staged | {version: reason})
            state = replace(state, last_version=max(version, listing.last_version))

            def keep() -> Source:
                self._store.write_state(name, state)
                if twins and not listing.versions[version].uploaded:
                    return listing.versions[version].source
                return self._store.put(name, version, path)  # over a twin too, which may be damaged

            if not self._registry.serves(name, version, bundle.digest):
                self._registry.set_policy(name, self._registry.pinned(name), state.staged)
                await self._registry.load(Source(name, version, path), keep)
                self._reconciler.forget_failures(name)
            message = f"Uploaded version {version} of {name!r}"
            log_change(
                "upload", message, name, version, digest=bundle.digest, staged=state.staged.get(version)
            )
            if default and self._registry.defaults.get(name) != version:
                await self._promote(await self.list_one(name), version)
            return version, None if default else state.staged.get(version)

    async def delete(self, name: str, version: int) -> None:
        async with self._changing(name) as listing:
            file = _version_of(listing, version)
            if not file.uploaded:
                raise ConflictError(
                    f"Version {version} of {name!r} was not uploaded but comes from a served path, which"
                    " lowbit never changes; unload it, or delete the file yourself."
                )
            _refuse_if_pinned(listing, version)
            await asyncio.to_thread(self._store.remove, file.source)
            log_change("delete", f"Deleted version {version} of {name!r}", name, version, digest=file.digest)
            if file.digest:
                await asyncio.to_thread(VariableStore(self._data_dir, name, file.digest).mark_deleted, True)
            if version in listing.state.staged:
                with contextlib.suppress(StorageError):  # deleting must work on a full disk
                    await asyncio.to_thread(
                        self._store.write_state, name, listing.state.without_staged(version)
                    )
            await self._registry.unload(name, version)
            listing = await self.list_one(name)
            await self._reconciler.apply(listing)
            await self._discard_variables(listing)

    async def discard_deleted_variables(self) -> None:
        """Discards the values of deleted versions whose last jobs and requests have ended since."""
        for name in {name for name, _ in await in_disk_thread(marked_deleted, self._data_dir)}:
            if not self._locks[name].locked():
                async with self._changing(name, create=True) as listing:
                    await self._discard_variables(listing)

    async def _discard_variables(self, listing: Listing) -> None:
        for name, digest in await in_disk_thread(marked_deleted, self._data_dir):
            if name == listing.name:
                values = VariableStore(self._data_dir, name, digest)
                with contextlib.suppress(LowbitError):  # the job database may be back next time
                    if any(file.digest == digest for file in listing.versions.values()):
                        await in_disk_thread(values.mark_deleted, False)
                    elif (name, digest) not in await self._registry.jobs.needed_weights():
                        await in_disk_thread(values.discard)

    def _reason_to_stage(self, name: str, manifest: Manifest, default: bool | None) -> str | None:
        if default is not None:
            return None if default else "Staged on request."
        present = self._registry.loaded(name, self._registry.defaults.get(name, 0))
        if present and (change := breaking_change(present.manifest, manifest)):
            return f"Staged, since it would break the callers of version {present.version}: {change}."
        return None

    async def _promote(self, listing: Listing, version: int) -> None:
        """Makes a version the default, with a pin only if a higher one would otherwise be."""
        state = listing.state.without_staged(version)
        pinned = None if version == max(listing.wanted.keys() - state.staged.keys()) else version
        message = f"Made version {version} of {listing.name!r} the default"
        await self._commit(listing, replace(state, pinned=pinned), "promote", message, version)

    async def _follow(self, listing: Listing, changes: int) -> None:
        name = listing.name
        if self._locks[name].locked() or self._changes[name] != changes:
            return  # the listing may be out of date
        try:
            async with self._locks[name]:
                self._changes[name] += 1
                await self._reconciler.apply(listing)
                if listing.last_version > listing.state.last_version:
                    await in_disk_thread(self._store.reserve_versions, name, listing.last_version)
        except Exception:
            self._background.errors["watch"] += 1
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

    async def _commit(
        self, listing: Listing, state: ModelState, event: str, message: str, version: int | None
    ) -> None:
        try:
            state = replace(state, last_version=listing.last_version)
            await asyncio.to_thread(self._store.write_state, listing.name, state)
            log_change(event, message, listing.name, version)
            listing = Listing(listing.name, listing.versions, state)
        finally:  # after a failed write, this undoes any load that was made for it
            await self._reconciler.apply(listing)


def _refuse_if_pinned(listing: Listing, version: int) -> None:
    if listing.state.pinned == version:
        raise ConflictError(
            f"Version {version} of {listing.name!r} is pinned; first load the version that should take its"
            " traffic, or unload the whole model."
        )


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
