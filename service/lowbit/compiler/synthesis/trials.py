"""Chooses the samples on which a model is calibrated and judged: the user's, or else synthetic ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice

import numpy as np

from lowbit.bundle.manifest import TensorSpec
from lowbit.bundle.samples import make_inputs
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.frontend.roles import is_length, is_mask
from lowbit.compiler.samples.mixtures import mixtures
from lowbit.compiler.samples.padding import Padding, remove_padding
from lowbit.compiler.samples.reference import Reference
from lowbit.compiler.samples.split import batched, split_samples
from lowbit.compiler.samples.trials import Answered, Trials, answer
from lowbit.compiler.serialize import Run
from lowbit.compiler.synthesis import features, pixels, sounds, text
from lowbit.compiler.synthesis.source import Maker, Source
from lowbit.compiler.verification.comparison import Meanings, compare
from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors

_KINDS = (pixels.sources, sounds.sources, text.sources, features.sources)
_FITTING_SEED, _CHECKING_SEED, _RANKING_SEED = range(3)
_PROBES = 4
_LEAST_VARIATION = 1e-4
"""Outputs that differ between samples by less than this share of their size suggest the wrong range."""


@dataclass(frozen=True)
class Hints:
    """What a caller knows about a model beyond its graph."""

    samples: Sequence[Tensors] = ()
    """Realistic inputs to use in place of synthetic ones: distinct, and each with a batch of one."""
    description: str = "samples that suit its task"
    meanings: Meanings = field(default_factory=dict)


def choose_trials(model: FloatModel, reference: Reference, hints: Hints) -> Trials:
    """``model`` is the source, before any pass."""
    if reference.fitting:
        return _of_the_user(model, reference, hints)
    if hints.samples:
        return _of_the_caller(model.load(), reference, hints)
    return _synthetic(model, model.load(), reference, hints) if reference.checking else Trials()


def _of_the_user(model: FloatModel, reference: Reference, hints: Hints) -> Trials:
    padding, feeds = reference.padding, reference.checking
    expected = list(map(padding.real_outputs, feeds, reference.expected))
    has_choices = any(each.agreement is not None for each in compare(expected, expected, hints.meanings))
    altered = answer(model.load(), mixtures(feeds), padding) if has_choices else Answered()
    checking = Answered(feeds, expected)
    return Trials(
        checking, lambda: reference.fitting, lambda: reference.ranking, altered, padding, hints.meanings
    )


def _of_the_caller(run: Run, reference: Reference, hints: Hints) -> Trials:
    samples, padding = remove_padding(run, list(hints.samples), list(filter(is_mask, hints.samples[0])))
    split = split_samples(samples, has_budget=True)
    fitting, ranking = (batched(x) if reference.batchable else x for x in (split.fitting, split.ranking))
    checking = answer(run, split.checking, padding)
    return Trials(
        checking, lambda: fitting, lambda: ranking, Answered(), padding, hints.meanings, hints.description
    )


def _synthetic(model: FloatModel, run: Run, reference: Reference, hints: Hints) -> Trials:
    def made(maker: Maker, seed: int) -> Iterator[Tensors]:
        for index, known in enumerate(maker(np.random.default_rng(seed))):
            rest = [each for each in model.inputs if each.name not in known]
            sample = known | (make_inputs(rest, reference.recipes, 3 * index + seed) if rest else {})
            sample |= _lengths(model.inputs, sample)
            yield {x.name: np.array(sample[x.name], x.numpy_dtype, order="C") for x in model.inputs}

    def joined(samples: Sequence[Tensors]) -> Sequence[Tensors]:
        return batched(samples) if reference.batchable else samples

    def variation(source: Source) -> float | None:
        try:
            run(max(islice(made(source.fitting, _FITTING_SEED), source.probed), key=_size))
            return _variation(list(map(run, islice(made(source.checking, _CHECKING_SEED), _PROBES))))
        except InferenceError:
            return None

    lifeless: dict[str, Source] = {}
    for source in (each for kind in _KINDS for each in kind(model, reference.recipes)):
        if source.description in lifeless or (varies := variation(source)) is None:
            continue
        if varies >= _LEAST_VARIATION:
            chosen: Source | None = source
            break
        lifeless[source.description] = source
    else:
        chosen = next(iter(lifeless.values()), None)
    if chosen is None:
        checking = Answered(reference.checking, reference.expected)
        return Trials(
            checking, ranking=lambda: reference.checking, meanings=hints.meanings, synthetic="random values"
        )
    fitted, checked, ranked = chosen.fitting, chosen.checking, chosen.ranked
    checking = answer(run, made(checked, _CHECKING_SEED), Padding())
    return Trials(
        checking,
        cache(lambda: joined(list(made(fitted, _FITTING_SEED)))),
        cache(lambda: joined(list(islice(made(checked, _RANKING_SEED), ranked)))),
        meanings=hints.meanings,
        synthetic=chosen.description,
    )


def _lengths(inputs: Sequence[TensorSpec], sample: Tensors) -> Tensors:
    """For each input that states how long a sequence is, the whole length. A model ignores what lies beyond.

    The sequence is the nearest input before it that has a free size besides its batch, or else the first.
    """
    lengths, sizes = {}, [(index, _free_size(spec, sample[spec.name])) for index, spec in enumerate(inputs)]
    sequences = [(index, size) for index, size in sizes if size]
    for index, spec in enumerate(inputs):
        if sequences and is_length(spec.name) and spec.numpy_dtype.kind == "i" and not sizes[index][1]:
            _, size = max((each for each in sequences if each[0] < index), default=sequences[0])
            lengths[spec.name] = np.full(sample[spec.name].shape, size)
    return lengths


def _free_size(spec: TensorSpec, value: np.ndarray) -> int:
    sizes = zip((spec.shape or ())[1:], value.shape[1:], strict=False)
    return max((size for stated, size in sizes if not isinstance(stated, int)), default=0)


def _size(sample: Tensors) -> int:
    return sum(each.size for each in sample.values())


def _variation(answers: Sequence[Tensors]) -> float:
    """How much the liveliest output differs between samples, relative to its size."""
    shares = [0.0]
    for name in answers[0]:
        values = [each[name] for each in answers]
        if any(x.shape != values[0].shape or x.dtype.kind != "f" for x in values):
            shares.append(any(not np.array_equal(x, values[0]) for x in values))
        elif (stack := np.where(np.isfinite(values), values, 0).astype(np.float64)).any():
            stack /= np.abs(stack).max()
            shares.append(float(np.sqrt(stack.var(axis=0).sum() / np.square(stack).mean(axis=0).sum())))
    return max(shares)
