"""A model's files, in a local folder or fetched one at a time from the hub."""

import json
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from lowbit.compiler.frontend import hub
from lowbit.errors import ModelError

_Parsed = TypeVar("_Parsed")


class Repository:
    """A folder in the hub's layout."""

    commit: hub.HubName | None = None

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self.used: list[Path] = []
        """The files that have been read."""
        self._folder = folder

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file()

    def path(self, name: str) -> Path:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ModelError(f"{self.name} points outside its own folder, to {name!r}.")
        if not self.has(name):
            raise ModelError(f"{self.name} has no {name}, which this model needs.")
        self.used.append(self._fetch(name))
        with self.used[-1].open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ModelError(f"{name} in {self.name} is a Git LFS pointer; run `git lfs pull`.")
        return self.used[-1]

    def text(self, name: str) -> str:
        try:
            return self.path(name).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{name} in {self.name} is not UTF-8 text; save it as that.") from error

    def json(self, name: str, kind: type[_Parsed]) -> _Parsed:
        """A JSON file as ``kind``. A file that is absent reads as an empty object."""
        try:
            return msgspec.convert(json.loads(self.text(name)) if self.has(name) else {}, kind)
        except (json.JSONDecodeError, msgspec.ValidationError) as error:
            raise ModelError(f"{name} in {self.name} cannot be used ({error}).") from error

    def source_of(self, name: str) -> str | Path:
        """An ONNX file in the form that ``load_source`` takes, which also finds its external data."""
        return self._folder / name

    def _fetch(self, name: str) -> Path:
        return self._folder / name


class HubRepository(Repository):
    """One commit of a repository on the hub. Its files go into Hugging Face's cache."""

    commit: hub.HubName

    def __init__(self, name: hub.HubName) -> None:
        self.name, self.used = name.repository, []
        self.commit, self._files = hub.list_files(name)

    def has(self, name: str) -> bool:
        return name in self._files

    def source_of(self, name: str) -> str | Path:
        return f"{self.commit}/{name}"

    def _fetch(self, name: str) -> Path:
        return hub.download_file(self.commit, name)
