"""Runs a text model on token sequences of any lengths."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from lowbit.bundle.manifest import Manifest, TensorSpec

Tensors = dict[str, np.ndarray]
Run = Callable[[Tensors], Tensors]

_MOST_BATCHES_IN_A_RUN = 1.5
"""Batches are formed before tokenizing, from an estimate. One that turns out a little large stays whole."""


class Batching(Protocol):
    """What a task needs of the runtime's batching strategy."""

    max_tokens: int

    def key(self, feeds: Tensors) -> Hashable | None: ...

    def join(self, requests: Sequence[Tensors]) -> Tensors: ...


class TokenSequence(NamedTuple):
    ids: list[int]
    types: list[int]
    prompt_tokens: int = 0
    """How many tokens at its start come before the caller's own text, when it has a prompt."""


def run_sequences(
    run: Run, manifest: Manifest, batching: Batching | None, sequences: Sequence[TokenSequence]
) -> np.ndarray:
    """The model's output, with one row for each sequence. No row depends on the other sequences.

    Sequences share runs as requests of one row each would: packed if the model allows that.
    """
    name = manifest.outputs[0].name
    requests = [as_feeds(manifest.inputs, [sequence]) for sequence in sequences]
    if batching is None or len(requests) == 1:
        return np.concatenate([run(feeds)[name] for feeds in requests])
    batches: list[list[int]] = []
    open_batches: dict[Hashable, tuple[list[int], int]] = {}
    for index, feeds in enumerate(requests):
        key, length = batching.key(feeds), len(sequences[index].ids)
        batch, tokens = open_batches.get(key, ([], 0))
        if not batch or tokens + length > _MOST_BATCHES_IN_A_RUN * batching.max_tokens:
            batches.append(batch := [])
            tokens = 0
        batch.append(index)
        open_batches[key] = batch, tokens + length
    parts = [run(batching.join([requests[index] for index in batch]))[name] for batch in batches]
    return np.asarray(np.concatenate(parts)[np.argsort(np.concatenate(batches))])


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
