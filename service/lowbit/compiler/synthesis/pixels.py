"""Finds the size and the range of values in which a model takes images, and makes samples to suit.

An ONNX file does not state the range, and rounding that is fitted in the wrong one gains nothing. Training
leaves the first layer's channels with a spread of about 1, so the range that gives them that is taken.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np
import onnx_ir as ir

from lowbit.bundle.manifest import SampleSpec, TensorSpec
from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import MOVES_VALUES, constant, final_uses, is_op, only_reader, operand
from lowbit.compiler.quantization.taps import watch
from lowbit.compiler.synthesis import images
from lowbit.compiler.synthesis.source import Source, sample_count
from lowbit.errors import InferenceError, ModelError
from lowbit.runtime.batching import Tensors

_MEAN, _SPREAD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)  # ImageNet's
_RAW: dict[str, tuple[np.ndarray | float, np.ndarray | float]] = {
    "from 0 to 1": (0.0, 1.0),
    "from 0 to 255": (0.0, 255.0),
}
_RANGES = {
    "normalised as for ImageNet": (_MEAN, 1 / _SPREAD),
    "from -1 to 1": (0.5, 2.0),
    **_RAW,
    "from 0 to 255, less their mean": (_MEAN, 255.0),
}
"""What is subtracted from pixels of 0 to 1, and what they are then multiplied by."""
_PHOTOGRAPHS = (images.leaves, images.blobs) * 3 + (images.leaves, images.writing)
_OTHER_PHOTOGRAPHS = (images.polygons, images.collage) * 3 + (images.writing, images.polygons)
_LINES = (images.writing,) * 7 + (images.leaves,)
_SQUARE, _SMALL_SQUARE, _STRIPS = (224, 224), (32, 32), ((48, 320), (32, 320))
_SMALLEST_SIDE, _CANVAS_SIDE = 16, 64
_SMALL_MODEL_BYTES = 1 << 18
_FITTED_PIXELS, _CHECKED_PIXELS = 32 * 224**2, 16 * 224**2
_SCALES = frozenset({"Add", "Div", "Mul", "Sub"})


@dataclass(frozen=True)
class _Images:
    """An image input at one shape."""

    name: str
    shape: tuple[int, ...]
    channel_axis: int

    @property
    def size(self) -> tuple[int, int]:
        return (self.shape[2], self.shape[3]) if self.channel_axis == 1 else (self.shape[1], self.shape[2])

    def painted(self, painters: Sequence[images.Painter], rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Endless images. Small ones are cut from a larger canvas, which is quicker."""
        height, width = self.size
        down, across = (max(1, _CANVAS_SIDE // side) if height == width else 1 for side in self.size)
        for painter in cycle(painters):
            canvas = painter(rng, height * down, width * across)
            yield from (
                canvas.reshape(down, height, across, width, 3).swapaxes(1, 2).reshape(-1, height, width, 3)
            )

    def sample(self, image: np.ndarray, scaling: str) -> Tensors:
        offset, gain = _RANGES[scaling]
        pixels = (image - offset) * gain
        pixels = pixels.mean(axis=2, keepdims=True) if self.shape[self.channel_axis] == 1 else pixels
        return {self.name: np.broadcast_to(np.moveaxis(pixels[None], 3, self.channel_axis), self.shape)}

    def samples(
        self, painters: Sequence[images.Painter], count: int, scaling: str, rng: np.random.Generator
    ) -> Iterator[Tensors]:
        return (self.sample(image, scaling) for image in islice(self.painted(painters, rng), count))


def sources(model: FloatModel, recipes: Mapping[str, SampleSpec]) -> Iterator[Source]:
    """Each range in turn, from the likeliest."""
    for spec, value in zip(model.inputs, model.ir.graph.inputs, strict=False):
        for found in _shapes(spec, recipes[spec.name].shape, model.source_bytes < _SMALL_MODEL_BYTES):
            try:
                scalings = ["from 0 to 255"] if spec.dtype == "uint8" else _likely_ranges(model, value, found)
            except (InferenceError, ModelError):
                continue
            is_line, pixels = found.size[1] >= 3 * found.size[0], math.prod(found.size) * found.shape[0]
            fitted, checked = (_LINES, _LINES[:1]) if is_line else (_PHOTOGRAPHS, _OTHER_PHOTOGRAPHS)
            for scaling in scalings:
                yield Source(
                    f"{'lines of writing' if is_line else 'photograph-like images'} {scaling}",
                    partial(found.samples, fitted, sample_count(_FITTED_PIXELS, pixels, 8, 64), scaling),
                    partial(found.samples, checked, sample_count(_CHECKED_PIXELS, pixels, 4, 16), scaling),
                    sample_count(_CHECKED_PIXELS // 4, pixels, 1, 4),
                )


def _shapes(spec: TensorSpec, known: tuple[int, ...], is_small_model: bool) -> Iterator[_Images]:
    """A model that takes any width but only a small height reads lines of text."""
    if spec.shape is None or len(known) != 4 or not (spec.numpy_dtype.kind == "f" or spec.dtype == "uint8"):
        return
    channels = [axis for sizes in (spec.shape, known) for axis in (1, 3) if sizes[axis] in (1, 3)]
    if not channels:
        return
    sides = (2, 3) if channels[0] == 1 else (1, 2)
    shapes = []
    for size in [_SMALL_SQUARE] * is_small_model + [_SQUARE, *_STRIPS]:
        free = {
            axis: side
            for axis, side in zip(sides, size, strict=True)
            if not isinstance(spec.shape[axis], int)
        }
        shapes.append(tuple(free.get(axis, side) for axis, side in enumerate(known)))
    for shape in dict.fromkeys([*shapes, known]):
        if min(shape[axis] for axis in sides) >= _SMALLEST_SIDE:
            yield _Images(spec.name, shape, channels[0])


def _likely_ranges(model: FloatModel, value: ir.Value, found: _Images) -> list[str]:
    """A graph that scales its input takes raw pixels, and is judged by what its first layer receives."""
    first = _first_convolution(value, model.ir.graph)
    if first is None:
        return list(_RANGES)
    is_scaled = not any(
        node is first for node, _ in final_uses(value, MOVES_VALUES | {"Cast", "Concat", "Pad"})
    )
    watched = (operand(first, 0) if is_scaled else _after_normalisation(first)).name or ""
    rng, scalings = np.random.default_rng(0), list(_RAW if is_scaled else _RANGES)
    pictures = list(islice(found.painted([images.leaves], rng), 2))
    feeds = (found.sample(picture, scaling) for scaling in scalings for picture in pictures)
    seen = [each[watched].astype(np.float64) for each in watch(model, [watched], feeds)]
    misfits = {}
    for index, scaling in enumerate(scalings):
        x = np.concatenate(seen[2 * index : 2 * index + 2])
        with np.errstate(all="ignore"):
            spread = np.sqrt(np.mean(x**2)) if is_scaled else np.median(x.std(axis=(0, 2, 3)))
            offset = 0 if is_scaled else np.sqrt(np.mean(x.mean(axis=(0, 2, 3)) ** 2))
            misfits[scaling] = np.nan_to_num(abs(np.log(spread)) + np.log1p(offset) / 2, nan=np.inf)
    return sorted(scalings, key=misfits.__getitem__)


def _first_convolution(image: ir.Value, graph: ir.Graph) -> ir.Node | None:
    """The first 2-D convolution, if the image is the only input that reaches it."""
    reached, others = {image}, set(graph.inputs) - {image}
    for node in graph:
        if others.intersection(node.inputs):
            others.update(node.outputs)
        elif reached.intersection(node.inputs):
            if is_op(node, "Conv") and len(operand(node, 1).shape or ()) == 4:
                return node
            reached.update(node.outputs)
    return None


def _after_normalisation(layer: ir.Node) -> ir.Value:
    value = layer.outputs[0]
    while node := only_reader(value, "BatchNormalization", *_SCALES):
        if node.inputs[0] is not value or any(constant(each) is None for each in node.inputs[1:]):
            break
        value = node.outputs[0]
    return value
