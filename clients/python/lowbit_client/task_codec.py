"""Text and images on their way to the server, and its vectors, scores and labels as arrays."""

import base64
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import httpx2
import numpy as np

from lowbit_client.errors import InvalidInputError, ServerError, describe_stranger
from lowbit_client.files import FilePath, open_source
from lowbit_client.replies import Array

RawInput = str | bytes | os.PathLike[str]
"""A text; or an image, as its path, the bytes of its file or a ``data:`` URL."""


class Classification(NamedTuple):
    """Two arrays of (inputs, top_k), best first. For a single input, they have only the last axis."""

    labels: Array
    scores: Array


def as_items(given: object, name: str) -> tuple[list[Any], bool]:
    """The items of one input or of several, and whether it was one."""
    if isinstance(given, str | bytes | os.PathLike):
        return [given], True
    if not isinstance(given, Iterable) or isinstance(given, Mapping | Set):
        raise InvalidInputError(f"{name} is a {type(given).__name__}; pass a text or an image, or a list.")
    return list(given), False


def as_data_url(image: FilePath | bytes) -> str:
    """The server finds the format from the bytes."""
    if isinstance(image, str) and image.startswith("data:"):
        return image
    with open_source("image", image) as file:
        return "data:image/*;base64," + base64.b64encode(file.read()).decode()


def read_answer(kind: str, response: httpx2.Response) -> Any:
    """For rerank, each document's score in the order given, or NaN for one that ``top_n`` left out."""
    try:
        reply = response.json()
        if kind == "embed":
            return np.array([_vector(entry["embedding"]) for entry in reply["data"]], np.float32)
        if kind == "rerank":
            scores = {entry["index"]: entry["relevance_score"] for entry in reply["results"]}
            return np.array([scores.get(index, np.nan) for index in range(max(scores, default=-1) + 1)])
        rows = [entry["labels"] for entry in reply["data"]]
        labels, values = ([[each[key] for each in row] for row in rows] for key in ("label", "score"))
        return Classification(np.array(labels, object), np.array(values, np.float64))
    except (KeyError, TypeError, ValueError) as error:
        raise ServerError(describe_stranger(response)) from error


def _vector(embedding: str | list[float]) -> Any:
    return np.frombuffer(base64.b64decode(embedding), "<f4") if isinstance(embedding, str) else embedding
