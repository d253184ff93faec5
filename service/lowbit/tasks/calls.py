"""embed, rerank and classify in the caller's own process, as ``Runner`` offers them."""

import os
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.bundle.task import TaskSpec
from lowbit.errors import InvalidInputError
from lowbit.tasks.answers import Rows
from lowbit.tasks.inputs import Inputs, split
from lowbit.tasks.model import TaskModel
from lowbit.tasks.sequences import Run

RawInput = str | bytes | os.PathLike[str]
"""A text; or an image, as its path, the bytes of its file or a ``data:`` URL."""

_PIECE_TOKENS, _PIECE_ITEMS = 1024, 256


def as_items(task: TaskSpec, given: object, name: str) -> tuple[list[Any], bool]:
    """The items of one input or of several, and whether it was one."""
    is_single = isinstance(given, str | bytes | os.PathLike)
    if not is_single and (not isinstance(given, Iterable) or isinstance(given, Mapping | Set)):
        wanted = "a string" if task.text else "an image's path or bytes"
        raise InvalidInputError(f"{name} is a {type(given).__name__}; pass {wanted}, or a list of them.")
    items: list[Any] = list(given) if isinstance(given, Iterable) and not is_single else [given]
    return [Path(item).expanduser() if task.image and _is_path(item) else item for item in items], is_single


def answer(model: TaskModel, run: Run, task: TaskSpec, inputs: Inputs) -> np.ndarray:
    """The graph's row for each item."""
    rows = Rows(task, len(inputs.items))
    for piece, _ in split(task, inputs, _PIECE_TOKENS, _PIECE_ITEMS):
        rows.add(piece, model.answer(run, piece))
    return rows.values


def _is_path(item: object) -> bool:
    is_url = isinstance(item, str) and item.lower().startswith(("data:", "http://", "https://"))
    return isinstance(item, str | os.PathLike) and not is_url
