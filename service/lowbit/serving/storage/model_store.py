"""The models on disk: bundles in the served paths and the data folder, and each model's stored state.

Under the data folder, ``models/NAME/`` holds uploads as ``VERSION.lowbit``, beside ``state.json``.
"""

import contextlib
import functools
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, ClassVar

import msgspec
from msgspec.structs import replace

from lowbit.bundle.reader import open_bundle
from lowbit.errors import BundleError, InvalidInputError, LowbitError
from lowbit.serving.storage import files, locks
from lowbit.serving.storage.discovery import Source, check_model_name, discover, versions_in
from lowbit.serving.telemetry.logs import ErrorLog

_log = logging.getLogger(__name__)

_STATE = "state.json"

FileStamp = tuple[int, ...]


class ModelState(files.Record, frozen=True):
    NEWEST_FORMAT: ClassVar[int] = 2
    last_version: int = 0
    """The highest number that the model has ever had."""
    pinned: int | None = None
    unloaded: frozenset[int] = frozenset()
    staged: dict[int, str] = msgspec.field(default_factory=dict)
    """The versions that answer only by their number, each with the reason. New in format 2."""

    def without_staged(self, version: int | None) -> "ModelState":
        return replace(self, staged={other: why for other, why in self.staged.items() if other != version})


@dataclass(frozen=True)
class BundleFile:
    source: Source
    uploaded: bool
    stamp: FileStamp
    """Changes whenever the file does."""
    digest: str | None
    """None if the file cannot be read as a bundle."""


@dataclass(frozen=True)
class Listing:
    name: str
    versions: dict[int, BundleFile] = field(default_factory=dict)
    state: ModelState = field(default_factory=ModelState)
    problem: str | None = None
    """Why the model's state is unknown."""

    @property
    def wanted(self) -> dict[int, BundleFile]:
        return {number: found for number, found in self.versions.items() if number not in self.state.unloaded}

    @property
    def last_version(self) -> int:
        return max([self.state.last_version, *self.versions])


class ModelStore:
    """Its methods block on the disk; call them in a thread."""

    def __init__(self, paths: tuple[Path, ...], data_dir: Path) -> None:
        """Raises for a wrong path. If one becomes unreadable later, the last listing of the paths is kept."""
        self._paths = paths
        self._root = data_dir.absolute() / "models"
        self._served = discover(self._paths)
        self._errors = ErrorLog(_log, "Ignoring changes to the served paths")

    def list_all(self) -> dict[str, Listing]:
        served = self._discover()
        names = set(served)
        with contextlib.suppress(OSError):
            names.update(folder.name for folder in self._root.glob("[!.]*/"))
        return {name: self._listing(name, served[name]) for name in sorted(names)}

    def try_lock(self, name: str) -> BinaryIO | None:
        """Locks a model among all servers, or returns None if another holds its lock."""
        with files.storing(f"model {name!r}"):
            files.make_folder(self._folder(name))
            with contextlib.suppress(BlockingIOError):
                return locks.lock_folder(self._folder(name), wait=False)
        return None

    def write_state(self, name: str, state: ModelState) -> None:
        # A server that reads only format 1 would make a staged version the default, so it must refuse.
        state = replace(state, format_version=2 if state.staged else 1)
        with files.storing(f"the state of {name!r}"):
            files.write_record(self._folder(name) / _STATE, state)

    def reserve_versions(self, name: str, last_version: int) -> None:
        """Keeps uploads from taking these numbers, even if the served files that have them are removed."""
        with contextlib.suppress(LowbitError):
            if lock := self.try_lock(name):
                with lock:
                    state = files.read_record(self._folder(name) / _STATE, ModelState)
                    self.write_state(name, replace(state, last_version=max(last_version, state.last_version)))

    def put(self, name: str, version: int, staged: Path) -> Source:
        source = Source(name, version, self._folder(name) / f"{version}.lowbit")
        with files.storing(f"version {version} of {name!r}"):
            files.publish(staged, source.path)
        return source

    def remove(self, source: Source) -> None:
        with files.storing(f"a change to {source.name!r}"):
            source.path.unlink(missing_ok=True)
            files.flush(source.path.parent)

    def _folder(self, name: str) -> Path:
        check_model_name(name)
        return self._root / name

    def _discover(self) -> defaultdict[str, list[Source]]:
        with self._errors.catching(InvalidInputError):
            self._served = discover(self._paths)
        by_name = defaultdict(list)
        for source in self._served:
            by_name[source.name].append(source)
        return by_name

    def _listing(self, name: str, served: list[Source]) -> Listing:
        versions = {source.version: _inspect(source, uploaded=False) for source in served}
        try:
            folder = self._folder(name)
            with contextlib.suppress(FileNotFoundError):
                # An upload keeps its number, even if a served folder later uses the same one.
                versions |= {
                    each.version: _inspect(each, uploaded=True) for each in versions_in(name, folder)
                }
            return Listing(name, versions, files.read_record(folder / _STATE, ModelState))
        except (LowbitError, OSError) as error:
            return Listing(name, versions, problem=str(error))


def _inspect(source: Source, uploaded: bool) -> BundleFile:
    stamp: FileStamp = ()
    try:
        status = source.path.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return BundleFile(source, uploaded, stamp, _digest(source.path, stamp))
    except (OSError, BundleError):
        return BundleFile(source, uploaded, stamp, None)


@functools.lru_cache(maxsize=4096)
def _digest(path: Path, _: FileStamp) -> str:
    return open_bundle(path, verify=False).digest
