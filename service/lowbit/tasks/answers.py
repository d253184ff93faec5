"""Turns the graph's rows into what a caller asked for: vectors, relevance scores or labels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lowbit.bundle.task import TaskSpec
from lowbit.errors import InferenceError
from lowbit.tasks.inputs import Inputs

_LEAST_NORM = 1e-12


class Classification(NamedTuple):
    """Two arrays of (inputs, top_k), best first. For a single input, they have only the last axis."""

    labels: np.ndarray
    scores: np.ndarray


class Rows:
    """Gathers the answers to a call's pieces, in the order of its inputs."""

    def __init__(self, task: TaskSpec, count: int) -> None:
        self.values = np.empty((count, task.width), np.float32)
        self.tokens = 0

    def add(self, piece: Inputs, answer: Mapping[str, np.ndarray]) -> None:
        values = answer["values"]
        if not np.isfinite(values).all():
            name = piece.name(int(np.isfinite(values).all(axis=1).argmin()))
            raise InferenceError(f"{name} makes the model answer NaN or infinity; check the source model.")
        self.values[piece.positions] = values
        self.tokens += int(answer["tokens"])


def shortened(vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
    """Each vector's first ``dimensions`` values, normalized again."""
    if dimensions is None:
        return vectors
    kept = vectors[:, :dimensions]
    return np.asarray(kept / np.maximum(np.linalg.norm(kept, axis=1, keepdims=True), _LEAST_NORM))


def scores(task: TaskSpec, logits: np.ndarray) -> np.ndarray:
    """In float64, where large logits that differ still give scores that differ."""
    wide = logits.astype(np.float64)
    if task.activation == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -wide)))
    if task.activation == "softmax":
        powers = np.exp(wide - wide.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))
    return wide


def relevance(task: TaskSpec, logits: np.ndarray) -> np.ndarray:
    """One score from 0 to 1 for each document. Of two labels, the second means relevant."""
    return scores(task, logits)[:, -1]


def best_labels(task: TaskSpec, logits: np.ndarray, top_k: int | None) -> Classification:
    order = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    return Classification(
        np.array(task.labels, object)[order], np.take_along_axis(scores(task, logits), order, 1)
    )
