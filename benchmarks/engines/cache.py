"""Converted models and their outputs, kept on disk until something that they depend on changes."""

import hashlib
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import lowbit
from benchmarks.datasets import Feeds, Outputs
from benchmarks.engines.cases import Case
from benchmarks.engines.results import cpu_kind
from benchmarks.peers.engines import ORT_FP32, Engine
from lowbit.kernels.library import library_path


def _digest(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(chunk).digest() for chunk in chunks)).hexdigest()


def _samples_digest(samples: Sequence[Feeds]) -> str:
    return _digest(x.tobytes() for feeds in samples for x in feeds.values())


@cache
def _source_digest(*packages: str) -> str:
    root = Path(lowbit.__file__).parent
    return _digest(path.read_bytes() for each in packages for path in sorted((root / each).rglob("*.py")))


@dataclass(frozen=True)
class Prepared:
    """One engine's form of one model. Beside its folder are its outputs, and what both were made from."""

    case: Case
    engine: Engine
    work: Path

    @property
    def folder(self) -> Path:
        return self.engine.folder(self.case.source, self.work)

    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.iterdir())

    def exists(self) -> bool:
        return self.folder.is_dir() and "outputs" in self._stored_keys()

    def is_current(self) -> bool:
        return self.exists() and self._stored_keys() == self._keys()

    def outputs(self) -> Outputs:
        with np.load(self.folder.with_suffix(".npz")) as arrays:
            return [arrays[name] for name in arrays]

    def has_the_same_samples(self) -> bool:
        return self._stored_keys().get("samples") == self._keys()["samples"]

    def update(self) -> None:
        keys = self._keys()
        if not self.folder.is_dir() or self._stored_keys().get("model") != keys["model"]:
            print(f"{self.case.title}: converting for {self.engine.name}", file=sys.stderr)
            self._store_keys({})
            self.engine.converted(self.case.source, self.work, reuse=False)
            self._store_keys({"model": keys["model"]})
        if self._stored_keys() != keys:
            print(f"{self.case.title}: scoring {self.engine.name}", file=sys.stderr)
            with self.engine.load([self.folder], 1) as session:
                outputs = [session.run(feeds) for feeds in self.case.scored]
            self._store_keys({"model": keys["model"]})
            np.savez(self.folder.with_suffix(".npz"), *outputs)
            self._store_keys(keys)

    def _keys(self) -> dict[str, str]:
        source, outputs = self.case.source.stat(), [cpu_kind()]
        if self.engine.is_lowbit:
            made_by = [ORT_FP32.version, _source_digest("bundle", "compiler", "formats")]
            outputs += [_digest([library_path().read_bytes()]), _source_digest("runtime")]
        else:
            made_by = [self.engine.version, _samples_digest(self.case.calibration)]
        return {
            "model": " ".join([str(source.st_size), str(source.st_mtime_ns), *made_by]),
            "samples": _samples_digest(self.case.scored),
            "outputs": " ".join(outputs),
        }

    def _stored_keys(self) -> dict[str, str]:
        path = self.folder.with_suffix(".json")
        return json.loads(path.read_text()) if path.exists() else {}

    def _store_keys(self, keys: dict[str, str]) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.with_suffix(".json").write_text(json.dumps(keys))
