"""Divides the samples into those that calibration learns from and those that it is judged on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowbit.errors import InvalidInputError
from lowbit.runtime.batching import RowBatching, Tensors

MOST_SAMPLES = 4096
_MOST_CHECKING, _MOST_RANKING, _RANKING_BATCHES = 256, 32, 4
_BATCH_INTEGERS, _BATCH_FLOATS = 1 << 9, 1 << 16  # A token turns into far more activations than a pixel.


@dataclass(frozen=True)
class Split:
    fitting: list[Tensors]
    """What rounding is fitted to."""
    ranking: list[Tensors]
    """Samples that show how much each layer matters. For a budget they are not fitted to."""
    checking: list[Tensors]


def split_samples(samples: Sequence[Tensors], has_budget: bool, wanted: int = 0) -> Split:
    """Splits at random, since files are often sorted. Duplicates are dropped, so none is in two parts.

    A quarter is held back, or up to three quarters if ``wanted`` asks for more.
    """
    unique = distinct(samples)
    if len(unique) < 2:
        raise InvalidInputError(
            "The calibration data has only one distinct sample, or one batch of the model's fixed size, and"
            " some must be held back; give at least 2, and better 32 or more."
        )
    chosen = [unique[i] for i in np.random.default_rng(0).permutation(len(unique))[: MOST_SAMPLES + wanted]]
    checking = max(1, min(len(chosen) // 4, _MOST_CHECKING), min(wanted, len(chosen) * 3 // 4))
    # These run once for each layer, so large samples are few.
    ranking = min(len(chosen) // 8, _MOST_RANKING, _RANKING_BATCHES * _batch_size(chosen[0]))
    fitting = chosen[checking + ranking * has_budget :]
    return Split(fitting, chosen[checking:][: max(1, ranking)], chosen[:checking])


def distinct(samples: Sequence[Tensors]) -> list[Tensors]:
    return list({_digest(sample): sample for sample in samples}.values())


def _digest(sample: Tensors) -> bytes:
    digest = hashlib.sha256()
    for x in sample.values():
        digest.update(repr(x.shape).encode())
        digest.update(repr(x.tolist()).encode() if x.dtype == object else x.tobytes())
    return digest.digest()


def batched(samples: Sequence[Tensors]) -> list[Tensors]:
    """Samples of one shape joined along axis 0, for a model whose rows are independent."""
    by_shape: dict[tuple[tuple[int, ...], ...], list[Tensors]] = {}
    for sample in samples:
        by_shape.setdefault(tuple(x.shape for x in sample.values()), []).append(sample)
    batches = []
    for alike in by_shape.values():
        step = _batch_size(alike[0])
        for start in range(0, len(alike), step):
            part = alike[start : start + step]
            batches.append(part[0] if len(part) == 1 else RowBatching.join(part))
    return batches


def _batch_size(sample: Tensors) -> int:
    room = (
        (_BATCH_FLOATS if x.dtype.kind == "f" else _BATCH_INTEGERS) // max(1, x.size) for x in sample.values()
    )
    return max(1, min(room, default=1))
