"""Reads samples for a text or image model as users have them: lines of text, JSON lines, or images."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowbit.bundle.files import user_path
from lowbit.bundle.manifest import TensorSpec
from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import Tensors
from lowbit.tasks.calls import as_items
from lowbit.tasks.inputs import make_inputs
from lowbit.tasks.model import Task

MOST_IMAGES = 1024
"""More would take gigabytes as pixels, so this many are chosen at random."""

_Named = list[tuple[str, Any]]
"""Samples, each after its place in the data."""
_ARRAY_STARTS = (b"PK\x03\x04", b"\x93NUMPY")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*[\[{][\s\[{]*"')
_TEXT_FORMS = 'one text a line, or JSON lines such as {"text": "..."}'
_RERANK_FORMS = 'JSON lines such as {"query": "...", "documents": ["...", "..."]}'


def read_raw_samples(data: object, task: Task, inputs: Sequence[TensorSpec]) -> list[Tensors] | None:
    """The graph's inputs for each sample, or None if the data holds arrays. Long texts are cut."""
    if isinstance(data, list | tuple):
        items = as_items(task.spec, data, "calibration")[0]
        where, samples = "calibration", [(f"Sample {index}", item) for index, item in enumerate(items)]
    elif isinstance(data, str | os.PathLike) and not _holds_arrays(path := user_path(data)):
        where, samples = path.name, _images(path) if task.spec.image else _lines(path, task)
    else:
        return None
    if task.spec.image and len(samples) > MOST_IMAGES:
        samples = [samples[i] for i in np.random.default_rng(0).permutation(len(samples))[:MOST_IMAGES]]
    feeds = []
    for place, sample in samples:
        try:
            query, items = (None, [sample]) if task.spec.image else _texts(sample, task)
            feeds += task.feeds(inputs, make_inputs(task.spec, items, query=query, truncate=True))
        except InvalidInputError as error:
            raise InvalidInputError(f"{place} of {where}: {str(error).replace('Input 0', 'it')}") from error
    if not feeds:
        raise InvalidInputError(f"{where} holds no samples; give it some that are like the real inputs.")
    return feeds


def _holds_arrays(path: Path) -> bool:
    """A file is known by its first bytes, since an upload has no name."""
    if path.is_dir():
        return any(file.suffix.lower() in (".npz", ".npy") for file in path.iterdir())
    try:
        with path.open("rb") as file:
            return file.read(8).startswith(_ARRAY_STARTS) and path.suffix.lower() not in _TABLE_SUFFIXES
    except OSError as error:
        raise InvalidInputError(f"Cannot read the samples in {path}: {error.strerror}.") from error


def _images(folder: Path) -> _Named:
    if not folder.is_dir():
        raise InvalidInputError(
            f"{folder.name} is a file, and the model takes images; pass a folder of them."
        )
    found = ((file.relative_to(folder), file) for file in sorted(folder.rglob("*")))
    return [
        (str(name), file)
        for name, file in found
        if file.suffix.lower() in _IMAGE_SUFFIXES and not any(part.startswith(".") for part in name.parts)
    ]


def _lines(path: Path, task: Task) -> _Named:
    forms = _RERANK_FORMS if task.spec.kind == "rerank" else _TEXT_FORMS
    if path.is_dir() or path.suffix.lower() in _TABLE_SUFFIXES:
        found = "a folder" if path.is_dir() else "a table, and any of its columns could be meant"
        raise InvalidInputError(f"{path.name} is {found}; pass a file of {forms}.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path.name} is not UTF-8 text ({error}); save it as UTF-8.") from error
    if "\0" in text:
        raise InvalidInputError(f"{path.name} is not UTF-8 text, as it has NUL bytes; save it as UTF-8.")
    lines = [
        (f"Line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    # An upload has no name. JSON in a form that is not read must be refused, and not taken for sentences.
    is_json = _JSON_START.match(text) or 2 * sum(bool(_JSON_START.match(x)) for _, x in lines) >= len(lines)
    if not (is_json or path.suffix.lower() in _JSON_SUFFIXES):
        return lines
    samples = []
    for place, line in lines:
        try:
            samples.append((place, json.loads(line)))
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"{place} of {path.name} is not JSON ({error}); write {forms}.") from None
    return samples


def _texts(sample: object, task: Task) -> tuple[object, list[Any]]:
    """A sample's query, if the task has one, and its items."""
    match task.spec.kind, sample:
        case "rerank", {"query": query, "documents": [*documents]}:
            return query, documents
        case "rerank", {"query": query, "document": document} | [query, document]:
            return query, [document]
        case "rerank", _:
            raise InvalidInputError(f"a query and a document are needed; write {_RERANK_FORMS}.")
        case "classify", {"text": first, "text_pair": second} | [first, second]:
            return None, [[first, second]]
        case _, {"text": text} | (str() as text):
            return None, [text]
    raise InvalidInputError(f"it is not a text; write {_TEXT_FORMS}.")
