"""Batching strategies: which requests may share one run of a model, and how they are joined and split.

The server's batcher uses ``key`` and ``cost`` to form a batch, and the worker uses ``join`` and ``split``
to run it. A new way to batch is a subclass of ``Batching`` and a line in ``STRATEGIES``.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from lowbit.bundle.manifest import Manifest

Tensors = dict[str, np.ndarray]

LENGTHS = "ai.lowbit.lengths"
"""The extra input of a packed graph: how many tokens of each padded row are real."""


class Batching(ABC):
    """A strategy for one model. Each request's feeds list the inputs in one order."""

    max_tokens = 256
    """The most tokens in a batch. A larger one is no faster per token, takes memory and delays answers."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @staticmethod
    @abstractmethod
    def supports(manifest: Manifest) -> bool:
        """Whether the compiler found that this strategy leaves the model's answers unchanged."""

    @abstractmethod
    def key(self, feeds: Tensors) -> Hashable | None:
        """Requests with equal keys may share a batch. None means that the request runs alone."""

    @abstractmethod
    def cost(self, feeds: Tensors) -> tuple[int, int]:
        """The rows and tokens that a request with a key adds to its batch."""

    @abstractmethod
    def join(self, requests: Sequence[Tensors]) -> Tensors:
        """The feeds of one run, made from requests with equal keys."""

    @abstractmethod
    def split(self, outputs: Tensors, requests: Sequence[Tensors]) -> list[Tensors] | None:
        """Each request's part of that run's outputs, or None if they cannot be divided."""


class RowBatching(Batching):
    """Concatenates requests along axis 0. All their other sizes must be equal, so nothing is padded."""

    @cached_property
    def _free_axes(self) -> list[tuple[str, list[int]]]:
        shapes = {spec.name: list(enumerate(spec.shape or ()))[1:] for spec in self.manifest.inputs}
        free = {name: [i for i, size in shape if not isinstance(size, int)] for name, shape in shapes.items()}
        return [(name, axes) for name, axes in free.items() if axes]

    @staticmethod
    def supports(manifest: Manifest) -> bool:
        return manifest.batchable

    def key(self, feeds: Tensors) -> Hashable | None:
        rows, key = None, []
        for value in feeds.values():
            shape = value.shape
            if not shape or not shape[0] or rows not in (None, shape[0]):
                return None
            rows = shape[0]
            key.append(shape[1:])
        return tuple(key) or None

    def cost(self, feeds: Tensors) -> tuple[int, int]:
        """A row's tokens are the product of an input's free sizes after the first; a fixed row has none.

        The shortest input counts, since a decoder's long cache comes with few new tokens.
        """
        rows = _rows(feeds)
        if not self._free_axes:
            return rows, 0
        length = min(math.prod([feeds[name].shape[i] for i in axes]) for name, axes in self._free_axes)
        return rows, rows * length if length > 1 else 0

    @staticmethod
    def join(requests: Sequence[Tensors]) -> Tensors:
        return {name: np.concatenate([feeds[name] for feeds in requests]) for name in requests[0]}

    @staticmethod
    def split(outputs: Tensors, requests: Sequence[Tensors]) -> list[Tensors] | None:
        parts, end = [], 0
        rows = list(map(_rows, requests))
        if any(value.shape[:1] != (sum(rows),) for value in outputs.values()):
            return None
        for count in rows:
            start, end = end, end + count
            parts.append({name: value[start:end] for name, value in outputs.items()})
        return parts


class PackedBatching(Batching):
    """Joins token sequences of any lengths. The feeds are padded, but the graph skips the padding.

    ``packed_graph`` says how. Padding that a caller sent is part of its sequence, and is computed as usual.
    """

    max_length = 256
    """The compiler tests no further, so a longer sequence joins only those of its own length."""

    @staticmethod
    def supports(manifest: Manifest) -> bool:
        return manifest.batchable and manifest.token_axes is not None

    def key(self, feeds: Tensors) -> Hashable | None:
        shape = _shape(feeds)
        if not all(shape) or any(value.shape != shape for value in feeds.values()):
            return None
        return "packed" if shape[1] <= self.max_length else shape[1]

    def cost(self, feeds: Tensors) -> tuple[int, int]:
        rows, length = _shape(feeds)
        return rows, rows * length

    @staticmethod
    def join(requests: Sequence[Tensors]) -> Tensors:
        rows, lengths = zip(*map(_shape, requests), strict=True)
        if min(lengths) == max(lengths):
            return RowBatching.join(requests)
        row_lengths = np.repeat(np.array(lengths, np.int64), rows)
        is_real = np.arange(max(lengths)) < row_lengths[:, None]
        joined = {name: np.zeros(is_real.shape, value.dtype) for name, value in requests[0].items()}
        for name, padded in joined.items():
            padded[is_real] = np.concatenate([feeds[name] for feeds in requests], axis=None)
        return joined | {LENGTHS: row_lengths}

    def split(self, outputs: Tensors, requests: Sequence[Tensors]) -> list[Tensors] | None:
        return split_padded(outputs, requests, self.manifest.token_axes or {})


def split_padded(
    outputs: Tensors, requests: Sequence[Tensors], token_axes: Mapping[str, Sequence[int]]
) -> list[Tensors] | None:
    """Each request's rows of the outputs, cut to its own length along their token axes."""
    lengths = [_shape(feeds)[1] for feeds in requests]
    longest, parts = max(lengths), RowBatching.split(outputs, requests)
    for name, value in outputs.items():
        axes = token_axes.get(name, ())
        if parts is None or any(value.shape[axis : axis + 1] != (longest,) for axis in axes):
            return None
        for part, length in zip(parts, lengths, strict=True) if axes else ():
            real = tuple(slice(length if axis in axes else None) for axis in range(value.ndim))
            part[name] = np.ascontiguousarray(part[name][real])
    return parts


STRATEGIES: tuple[type[Batching], ...] = (PackedBatching, RowBatching)
"""In order of preference."""


def batching_for(manifest: Manifest) -> Batching | None:
    """The best strategy that the model supports, or None if its requests must run alone."""
    return next((kind(manifest) for kind in STRATEGIES if kind.supports(manifest)), None)


def _rows(feeds: Tensors) -> int:
    return len(next(iter(feeds.values())))


def _shape(feeds: Tensors) -> tuple[int, ...]:
    return next(iter(feeds.values())).shape
