"""Variables in a worker's memory: a private copy or a shared mapping, kept or fetched for each run."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowbit.bundle.manifest import VariableSpec
from lowbit.bundle.reader import Bundle
from lowbit.bundle.variables import as_feed
from lowbit.runtime.batching import Tensors

_SHARED = ("sharded", "remote_sharded")
_KEPT = ("replicated", "sharded")
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)


@dataclass(frozen=True)
class Extent:
    """A range of a file. The memory that ``map`` or ``copy`` returns is freed with its last view."""

    path: Path
    offset: int
    size_bytes: int

    def map(self, flags: int = 0) -> memoryview:
        if not self.size_bytes:
            return memoryview(b"")
        lead_bytes = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            mapping = mmap.mmap(
                file.fileno(),
                lead_bytes + self.size_bytes,
                mmap.MAP_SHARED | flags,
                mmap.PROT_READ,
                offset=self.offset - lead_bytes,
            )
        return memoryview(mapping)[lead_bytes:]

    def copy(self) -> memoryview:
        try:
            memory = memoryview(mmap.mmap(-1, self.size_bytes or 1, mmap.MAP_PRIVATE))[: self.size_bytes]
        except OSError as error:
            raise MemoryError from error
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(memory) != self.size_bytes:
                raise OSError(f"{self.path} is cut short")
        return memory


def locate(bundle: Bundle, spec: VariableSpec, written: str | Path | None) -> Extent:
    size_bytes = bundle.manifest.members[spec.member].size_bytes
    if written is None:
        return Extent(bundle.path, bundle.offsets[spec.member], size_bytes)
    return Extent(Path(written), 0, size_bytes)


class PlacedVariables:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._extents: dict[str, Extent] = {}
        self._kept: Tensors = {}
        self._dropped = [spec for spec in bundle.manifest.variables if spec.placement not in _KEPT]
        copied = (spec for spec in self._dropped if spec.placement not in _SHARED)
        self.run_bytes = sum(bundle.manifest.members[spec.member].size_bytes for spec in copied)
        """The private memory that ``for_run`` takes."""
        self.use({})

    def use(self, paths: Mapping[str, str]) -> None:
        """Switches to the values in these files. Variables left out take their compiled values."""
        for spec in self._bundle.manifest.variables:
            extent = locate(self._bundle, spec, paths.get(spec.name))
            if extent != self._extents.get(spec.name):
                self._extents[spec.name] = extent
                if spec.placement in _KEPT:
                    self._kept.pop(spec.name, None)  # first, so that a write needs no more memory than a load
                    self._kept[spec.name] = self._fetch(spec)

    def for_run(self) -> Tensors:
        if not self._dropped:
            return self._kept
        return self._kept | {spec.name: self._fetch(spec) for spec in self._dropped}

    def _fetch(self, spec: VariableSpec) -> np.ndarray:
        extent = self._extents[spec.name]
        if spec.placement not in _SHARED:
            return as_feed(spec, extent.copy())
        return as_feed(spec, extent.map(_POPULATE if spec.placement in _KEPT else 0))
