"""Finds the bundles under the served paths, and gives each its model name and version."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lowbit.errors import InvalidInputError

_SUFFIX = ".lowbit"
_VERSION = re.compile(r"0*[1-9][0-9]{0,17}")
_MAX_NAME_BYTES = 200


@dataclass(frozen=True)
class Source:
    name: str
    version: int
    path: Path


def parse_version(text: str) -> int | None:
    return int(text) if _VERSION.fullmatch(text) else None


def check_model_name(name: str) -> None:
    """Refuses a name that is not safe as one segment of a URL or a path."""
    if name == "stats":
        raise InvalidInputError("The name 'stats' is taken by the route /v2/models/stats; rename the model.")
    if (
        not name.isprintable()
        or not 0 < len(name.encode()) <= _MAX_NAME_BYTES
        or name.startswith(".")
        or {"/", "\\"} & set(name)
    ):
        raise InvalidInputError(
            f"{name!r} cannot name a model; use up to {_MAX_NAME_BYTES} bytes of printable text,"
            " with no slash and no leading dot."
        )


def discover(paths: Iterable[Path]) -> list[Source]:
    found: dict[tuple[str, int], Source] = {}
    for path in paths:
        try:
            for source in _sources(path):
                first = found.setdefault((source.name, source.version), source)
                if first is not source and not first.path.samefile(source.path):
                    raise InvalidInputError(
                        f"{first.path} and {source.path} are both version {source.version} of"
                        f" {source.name!r}; rename one."
                    )
        except OSError as error:
            raise InvalidInputError(
                f"Cannot read {error.filename}: {error.strerror}; pass a bundle, a folder of bundles, or"
                " hf://OWNER/REPO for a model on the hub."
            ) from error
    return list(found.values())


def _sources(path: Path) -> Iterator[Source]:
    if path.is_file():
        if path.suffix == ".onnx":
            raise InvalidInputError(
                f"{path} is an ONNX model; make a bundle first, with"
                f" `lowbit compile {path} -o {path.stem}{_SUFFIX}`."
            )
        yield Source(path.stem, 1, path)
        return
    bundles = _bundles(path)
    if bundles and all(parse_version(bundle.stem) for bundle in bundles):  # one model's own folder
        yield from versions_in(path.resolve().name, path)
        return
    yield from (Source(bundle.stem, 1, bundle) for bundle in bundles)
    for entry in _entries(path):
        if entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):  # a volume has a closed lost+found
            yield from versions_in(entry.name, entry)


def versions_in(name: str, folder: Path) -> Iterator[Source]:
    for bundle in _bundles(folder):
        if version := parse_version(bundle.stem):
            yield Source(name, version, bundle)


def _bundles(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.suffix == _SUFFIX and not entry.is_dir()]


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
