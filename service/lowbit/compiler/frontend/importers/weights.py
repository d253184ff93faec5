"""Reads a folder's weights from safetensors files. A pickled checkpoint is never opened."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the type bfloat16.
import msgspec
import numpy as np
import safetensors

from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.errors import ModelError

_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_FLOATS = ("float32", "float16", "bfloat16", "float64")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(repository: Repository, folder: str) -> list[Path]:
    """``folder`` is empty or ends in a slash."""
    if repository.has(folder + _FILE):
        return [repository.path(folder + _FILE)]
    if repository.has(folder + _INDEX):
        shards = set(repository.json(folder + _INDEX, _Index).weight_map.values())
        return [repository.path(folder + shard) for shard in sorted(shards)]
    raise ModelError(
        f"{repository.name} has no {folder}{_FILE}, and lowbit does not open pickled checkpoints, which can"
        " run code; if you trust the model, load it with its own library, save it to a folder as"
        " safetensors, and compile that folder."
    )


class Weights:
    """Tensors by name, without the base model's ``prefix``, such as ``bert.``."""

    def __init__(self, repository: Repository, folder: str, prefix: str = "") -> None:
        self._where = repository.name
        self._places: dict[str, tuple[Any, str]] = {}
        for path in weight_files(repository, folder):
            try:
                file: Any = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise ModelError(
                    f"{path.name} in {self._where} is damaged ({error}); fetch it again."
                ) from error
            for stored in file.keys():  # noqa: SIM118  It is not a dict.
                name = stored.removeprefix(prefix)
                for old, new in _OLD_ENDINGS.items():
                    name = name.replace(old, new)
                self._places[name] = file, stored

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, *sizes: int | None) -> np.ndarray:
        """The tensor as float32. It must have these sizes, where None allows any."""
        if name not in self._places:
            raise ModelError(f"{self._where} has no weight {name!r}, which its configuration calls for.")
        file, stored = self._places[name]
        try:
            array: np.ndarray = file.get_tensor(stored)
        except (AttributeError, TypeError, safetensors.SafetensorError) as error:
            raise ModelError(
                f"Weight {name!r} cannot be read ({error}); use the unquantized model."
            ) from error
        if array.dtype.name not in _FLOATS:
            raise ModelError(f"Weight {name!r} is {array.dtype}; use the unquantized model.")
        if array.ndim != len(sizes) or any(
            n not in (None, m) for n, m in zip(sizes, array.shape, strict=True)
        ):
            wanted = ", ".join("?" if size is None else str(size) for size in sizes)
            raise ModelError(
                f"Weight {name!r} in {self._where} has shape {list(array.shape)}, but its configuration"
                f" calls for [{wanted}]."
            )
        return array.astype(np.float32, copy=False)
