"""Synthetic sounds from -1 to 1, for models that take a waveform. Times are in samples, at about 16 kHz."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from lowbit.bundle.manifest import SampleSpec, TensorSpec
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import MOVES_VALUES, final_uses, is_op, operand
from lowbit.compiler.synthesis.source import Source, sample_count
from lowbit.runtime.batching import Tensors

Sound = Callable[[np.random.Generator, int], np.ndarray]
_RATE = 16000
_SHORTEST, _FREE_LENGTH, _FREE_FRAMES = 256, 16000, 32
_FITTED_VALUES, _CHECKED_VALUES = 1 << 19, 1 << 18
_KEEPS_SOUND = MOVES_VALUES | {"Cast", "Concat", "Div", "Mul", "Pad", "Sub"}


def tone(rng: np.random.Generator, length: int) -> np.ndarray:
    """A clean sine, whose spectrum shows any leak in a filter."""
    return np.asarray(np.sin(2 * np.pi * 2 ** rng.uniform(6.5, 11.5) / _RATE * np.arange(length)))


def sweep(rng: np.random.Generator, length: int) -> np.ndarray:
    start, end = 2 ** rng.uniform(6, 12.5, 2)
    return np.asarray(np.sin(2 * np.pi * np.geomspace(start, end, length).cumsum() / _RATE))


def noise(rng: np.random.Generator, length: int) -> np.ndarray:
    spectrum = np.fft.rfft(rng.standard_normal(length))
    return np.fft.irfft(spectrum / (np.arange(len(spectrum)) + length / 400) ** rng.uniform(0, 1), length)


def notes(rng: np.random.Generator, length: int) -> np.ndarray:
    """Overlapping notes with overtones, which start sharply and fade."""
    sound = np.zeros(length)
    for start in [0, *rng.integers(0, length, 1 + 4 * length // _RATE)]:
        seconds, pitch = np.arange(min(length - start, _RATE)) / _RATE, 2 ** rng.uniform(6, 10)
        overtones = sum(
            np.sin(2 * np.pi * k * pitch * seconds) * rng.uniform(0.3, 1) / k for k in range(1, 7)
        )
        sound[start : start + len(seconds)] += overtones * np.exp(-seconds * rng.uniform(4, 9))
    return sound


def syllables(rng: np.random.Generator, length: int) -> np.ndarray:
    """Speech-like: a gliding buzz through a vowel's resonances, between hisses and pauses."""
    pieces, pitch = list[np.ndarray](), rng.uniform(90, 230)
    while sum(map(len, pieces)) < length:
        size, kind = int(rng.uniform(0.08, 0.25) * _RATE), rng.random()
        cycles = np.linspace(pitch, pitch * rng.uniform(0.8, 1.2), size).cumsum() / _RATE
        hertz, is_voiced = np.fft.rfftfreq(size, 1 / _RATE), kind < 0.7 or not pieces
        peaks = rng.uniform([300, 900, 2300], [800, 2200, 3000]) if is_voiced else rng.uniform(3000, 6000, 1)
        gain = np.prod([1 / (1 - (hertz / peak) ** 2 + 1j * hertz / peak / 7) for peak in peaks], axis=0)
        piece = np.fft.irfft(
            np.fft.rfft(cycles % 1 - 0.5 if is_voiced else rng.standard_normal(size)) * gain, size
        )
        loudness = rng.uniform(0.4, 1) if is_voiced else 0.15 if kind < 0.85 else 0.002
        pieces.append(piece / np.abs(piece).max() * loudness * np.hanning(size) ** 0.4)
    return np.concatenate(pieces)[:length]


def _samples(
    spec: TensorSpec,
    shape: tuple[int, ...],
    sounds: Sequence[Sound],
    values: int,
    hiss: float,
    rng: np.random.Generator,
) -> Iterator[Tensors]:
    length, full_scale = math.prod(shape), 32767 if spec.dtype == "int16" else 1
    for index in range(sample_count(values, length, 8, 32)):
        sound = sounds[index % len(sounds)](rng, length)
        sound = sound / np.abs(sound).max() * 2 ** rng.uniform(-3, -0.2)
        sound += rng.standard_normal(length) * hiss * rng.random() ** 4
        yield {spec.name: (sound * full_scale).reshape(shape)}


def sources(model: FloatModel, recipes: Mapping[str, SampleSpec]) -> Iterator[Source]:
    """For an input that a Fourier transform, or a convolution over one channel, reads as a long signal."""
    for spec, value in zip(model.inputs, model.ir.graph.inputs, strict=False):
        if not (spec.numpy_dtype.kind == "f" or spec.dtype == "int16") or not 1 <= len(spec.shape or ()) <= 3:
            continue
        readers = [node for node, index in final_uses(value, _KEEPS_SOUND) if index == 0]
        filters = [operand(node, 1).shape for node in readers if is_op(node, "Conv")]
        is_named = any(word in spec.name.lower() for word in ("audio", "wav", "input_values"))
        if is_named or any(is_op(x, "STFT", "DFT") for x in readers) or any(x and x[1] == 1 for x in filters):
            for shape in _shapes(spec, recipes[spec.name].shape):
                yield Source(
                    "tones, speech-like sounds and noise",
                    partial(
                        _samples, spec, shape, (syllables, notes, noise, syllables), _FITTED_VALUES, 0.02
                    ),
                    partial(_samples, spec, shape, (syllables, tone, notes, sweep), _CHECKED_VALUES, 0),
                    4,
                )


def _shapes(spec: TensorSpec, known: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """A second of sound if its length is free, and consecutive frames if each row is a short one."""
    stated = spec.shape or ()
    if not isinstance(stated[-1], int):
        yield from ((*known[:-1], length) for length in (_FREE_LENGTH, 512))
    if sum(size > 1 for size in known[1:]) <= 1 and math.prod(known) >= _SHORTEST:
        if not isinstance(stated[0], int) and math.prod(known) < _FREE_LENGTH // 8:
            yield (_FREE_FRAMES, *known[1:])
        yield known
