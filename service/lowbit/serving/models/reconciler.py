"""Loads and unloads a model's versions until the registry matches the disk, without a gap in service."""

import asyncio
import contextlib
import time

from lowbit.errors import LowbitError
from lowbit.serving.models.registry import Registry
from lowbit.serving.storage.model_store import BundleFile, FileStamp, Listing

_RETRY_SECONDS = 60.0


class Reconciler:
    """Callers must run one change at a time for each model."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._refused: dict[
            tuple[str, int], tuple[FileStamp, float]
        ] = {}  # the file, and when to try it again

    async def apply(self, listing: Listing) -> None:
        """Brings the registry into line with a listing. Failures are recorded there, not raised."""
        registry, name, wanted = self._registry, listing.name, listing.wanted
        if listing.problem is not None:
            registry.failures.update({(name, version): listing.problem for version in listing.versions})
            return
        for key in [key for key in registry.failures if key[0] == name]:
            if key[1] not in wanted or self._is_loaded(wanted[key[1]]):
                del registry.failures[key]
        pin = listing.state.pinned if listing.state.pinned in wanted else None
        due = [file for file in wanted.values() if self._is_due(file)]
        staged = listing.state.staged
        # The default goes first, so that no other version takes its traffic meanwhile.
        due.sort(
            key=lambda file: (file.source.version != pin, file.source.version in staged, -file.source.version)
        )
        registry.loading.update((name, file.source.version) for file in due)
        for group in (due[:1], due[1:]):
            can_pin = pin is not None and (registry.loaded(name, pin) or not registry.models(name))
            registry.set_policy(name, pin if can_pin else registry.pinned(name), staged)
            await asyncio.gather(*map(self._try_load, group))
        if pin is None and wanted:
            registry.set_policy(name, None, staged)
        await registry.unload(name, *self._surplus(listing))
        if not wanted:  # only now, or another version would be the default for a moment
            registry.set_policy(name, None, staged)

    async def load(self, file: BundleFile) -> None:
        """Loads a version, unless the same bundle is being served and its workers are up."""
        key = (file.source.name, file.source.version)
        if self._registry.serves(*key, file.digest):
            return
        try:
            await self._registry.load(file.source)
        except LowbitError:
            self._refused[key] = (file.stamp, time.monotonic() + _RETRY_SECONDS)
            raise
        self._refused.pop(key, None)

    def forget_failures(self, name: str) -> None:
        self._refused = {key: value for key, value in self._refused.items() if key[0] != name}

    async def _try_load(self, file: BundleFile) -> None:
        with contextlib.suppress(LowbitError):
            await self.load(file)

    def _is_loaded(self, file: BundleFile) -> bool:
        model = self._registry.loaded(file.source.name, file.source.version)
        return model is not None and model.bundle.digest == file.digest

    def _is_due(self, file: BundleFile) -> bool:
        stamp, retry_at = self._refused.get((file.source.name, file.source.version), (None, 0.0))
        return not self._is_loaded(file) and (stamp != file.stamp or time.monotonic() >= retry_at)

    def _surplus(self, listing: Listing) -> list[int]:
        loaded = {model.version for model in self._registry.models(listing.name)}
        wanted = listing.wanted
        if wanted and not loaded & wanted.keys():  # its file was replaced by one that will not load
            return [version for version in loaded if version in listing.state.unloaded]
        return [version for version in loaded if version not in wanted]
