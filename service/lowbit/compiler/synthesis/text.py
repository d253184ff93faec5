"""Token ids with the statistics of text, made without the model's tokenizer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lowbit.bundle.manifest import SampleSpec
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.synthesis.source import Source, sample_count
from lowbit.runtime.batching import Tensors

_SMALLEST_VOCABULARY = 1000
_FITTED_TOKENS, _CHECKED_TOKENS, _RANKED_TOKENS = 8192, 1024, 128
_FITTED_LENGTHS, _CHECKED_LENGTHS = (8, 12, 16, 24, 32, 64), (10, 20, 14, 28)


class Vocabulary(NamedTuple):
    start: int | None = None
    end: int | None = None
    marks: tuple[int, ...] = ()
    """The full stop, then the comma."""
    first_word: int = 0
    """From here on, tokenizers list their tokens roughly from the most frequent to the least."""


_BERT = Vocabulary(101, 102, (119, 117), 106)
_KNOWN = {
    30522: Vocabulary(101, 102, (1012, 1010), 1996),  # BERT, uncased
    28996: _BERT._replace(first_word=1103),  # BERT, cased
    119547: _BERT._replace(first_word=10104),  # multilingual BERT
    21128: _BERT._replace(marks=(), first_word=670),  # Chinese BERT
    30527: Vocabulary(0, 2, (1016, 1014), 2000),  # MPNet
    50265: Vocabulary(0, 2, (4, 6), 4),  # RoBERTa and BART
    250002: Vocabulary(0, 2, (5, 4), 4),  # XLM-R
    250037: Vocabulary(0, 2, (5, 4), 4),
    32128: Vocabulary(None, 1, (5, 6), 3),  # T5
    49408: Vocabulary(49406, 49407, (269, 267), 512),  # CLIP
    50257: Vocabulary(None, None, (13, 11), 256),  # GPT-2
}
"""The common tokenizers, by their number of tokens. Models lean heavily on the tokens that frame a text."""


@dataclass(frozen=True)
class _Writer:
    vocabularies: Mapping[str, int]
    """The number of tokens, for each input of token ids."""
    others: Mapping[str, SampleSpec]
    """The integer inputs of the same shape: masks, segments and positions."""
    rows: int
    writes_pairs: bool

    def samples(
        self, lengths: tuple[int, ...], tokens: int, rare: float, rng: np.random.Generator
    ) -> Iterator[Tensors]:
        for index in range(sample_count(tokens, self.rows * sum(lengths) // len(lengths), 8, 256)):
            length = lengths[index % len(lengths)]
            second = int(rng.integers(length // 4, length // 2 + 1)) if self.writes_pairs else 0
            sample = {
                name: np.stack([_text(rng, size, length, second, rare) for _ in range(self.rows)])
                for name, size in self.vocabularies.items()
            }
            for name, recipe in self.others.items():
                row = np.arange(length) if "pos" in name.lower() else np.arange(length) >= (second or length)
                sample[name] = np.tile(row.astype(np.int64).clip(recipe.low, recipe.high), (self.rows, 1))
            yield sample


def _text(rng: np.random.Generator, size: int, length: int, second: int, rare: float) -> np.ndarray:
    """Words by Zipf's law, with a ``rare`` share from anywhere. A related text starts at ``second``."""
    vocabulary = _KNOWN.get(size, Vocabulary())
    words = size - vocabulary.first_word
    ranks = np.where(
        rng.random(length) < rare, rng.integers(0, words, length), words ** rng.random(length) - 1
    )
    ids = vocabulary.first_word + ranks.astype(np.int64)
    if length < 6:
        return ids
    if vocabulary.marks:
        ids[rng.random(length) < 0.04] = vocabulary.marks[1]
        ids[-1 if vocabulary.end is None else -2] = vocabulary.marks[0]
    if second > 2:
        quoted = ids[1 : second - 1]
        is_quoted = rng.random(len(quoted)) < rng.uniform(0, 1.3)
        ids[second : second + len(quoted)][is_quoted] = quoted[is_quoted]
    if vocabulary.start is not None:
        ids[0] = vocabulary.start
    if vocabulary.end is not None:
        ids[[second - 1, -1]] = vocabulary.end
    return ids


def sources(model: FloatModel, recipes: Mapping[str, SampleSpec]) -> Iterator[Source]:
    """Texts of several lengths, or failing that of the one length that is known to run."""
    integers = [
        each for each in model.inputs if each.numpy_dtype.kind == "i" and len(recipes[each.name].shape) == 2
    ]
    ids = [
        each
        for each in integers
        if recipes[each.name].high + 1 >= _SMALLEST_VOCABULARY and "pos" not in each.name.lower()
    ]
    if not ids:
        return
    rows, length = shape = recipes[ids[0].name].shape
    alike = {each.name: recipes[each.name] for each in integers if recipes[each.name].shape == shape}
    vocabularies = {each.name: alike.pop(each.name).high + 1 for each in ids if each.name in alike}
    # A model with segments and a single score judges a pair of texts, such as a query and a passage.
    has_segments = any(each.low == 0 and "pos" not in name.lower() for name, each in alike.items())
    writer = _Writer(
        vocabularies,
        alike,
        rows,
        has_segments and any((each.shape or ())[-1:] == (1,) for each in model.outputs),
    )
    is_free = ids[0].shape is None or not isinstance(ids[0].shape[1], int)
    for fitted, checked in [(_FITTED_LENGTHS, _CHECKED_LENGTHS)] * is_free + [((length,), (length,))]:
        yield Source(
            "text-like token ids",
            partial(writer.samples, fitted, _FITTED_TOKENS, 0.3),
            partial(writer.samples, checked, _CHECKED_TOKENS, 0.05),
            sample_count(_RANKED_TOKENS, rows * max(checked) // 2, 1, 8),
            len(fitted),
        )
