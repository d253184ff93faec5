"""Runs a text model on token sequences of any lengths."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lowbit.bundle.manifest import Manifest, TensorSpec

Tensors = dict[str, np.ndarray]
Run = Callable[[Tensors], Tensors]


class TokenSequence(NamedTuple):
    ids: list[int]
    types: list[int]
    prompt_tokens: int = 0
    """How many tokens at its start come before the caller's own text, when it has a prompt."""


def run_sequences(run: Run, manifest: Manifest, sequences: Sequence[TokenSequence]) -> np.ndarray:
    """The model's output, with one row for each sequence. No row depends on the other sequences.

    Sequences of one length share a run, so nothing is padded.
    """
    groups: dict[int, list[int]] = {}
    for index, sequence in enumerate(sequences):
        groups.setdefault(len(sequence.ids) if manifest.batchable else index, []).append(index)
    name = manifest.outputs[0].name
    parts = [run(as_feeds(manifest.inputs, [sequences[i] for i in group]))[name] for group in groups.values()]
    if len(parts) == 1:
        return parts[0]
    return np.asarray(np.concatenate(parts)[np.argsort(np.concatenate(list(groups.values())))])


def as_feeds(inputs: Sequence[TensorSpec], sequences: Sequence[TokenSequence]) -> Tensors:
    """The graph's inputs for sequences of one length."""
    shape = len(sequences), len(sequences[0].ids)
    feeds = {}
    for spec in inputs:
        feed = feeds[spec.name] = np.ones(shape, spec.dtype)
        if spec.name == "input_ids":
            feed[:] = [sequence.ids for sequence in sequences]
        elif spec.name == "token_type_ids":
            feed[:] = [sequence.types for sequence in sequences]
        elif spec.name == "position_ids":
            feed[:] = np.arange(shape[1])
        elif spec.name == "pooling_mask":
            feed[:] = [np.arange(shape[1]) >= sequence.prompt_tokens for sequence in sequences]
    return feeds
