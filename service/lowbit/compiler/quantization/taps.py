"""Captures each layer's input from the running fp32 model, as rows that match the weight's depth."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import Builder, attribute
from lowbit.compiler.quantization.layers import Layer, Use
from lowbit.compiler.serialize import load
from lowbit.runtime.batching import Tensors

_MOST_PATCH_VALUES = 1 << 22


@dataclass(frozen=True)
class Window:
    """A convolution's geometry."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str
    groups: int

    def patches(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """im2col, as (positions, groups, depth) with channels last. A large image's positions are sampled."""
        count = len(self.sizes)
        spans = [(size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True)]
        pads = [self._pad(axis, x.shape[2 + axis], spans[axis]) for axis in range(count)]
        image = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *pads, (0, 0)])
        windows = sliding_window_view(image, spans, tuple(range(1, count + 1)))
        windows = windows[tuple(slice(None, None, s) for s in (1, *self.strides, 1, *self.dilations))]
        windows = np.moveaxis(windows, count + 1, -1)
        grid, width = windows.shape[: count + 1], x.shape[1] * int(np.prod(self.sizes))
        positions = sample_rows(np.arange(np.prod(grid)), max(1, _MOST_PATCH_VALUES // width), rng)
        patches = windows[np.unravel_index(positions, grid)]
        patches = patches.reshape(len(positions), width // x.shape[1], self.groups, x.shape[1] // self.groups)
        return np.asarray(patches.swapaxes(1, 2).reshape(len(positions), self.groups, width // self.groups))

    def _pad(self, axis: int, length: int, span: int) -> tuple[int, int]:
        if not self.auto_pad.startswith("SAME"):
            return self.pads[axis], self.pads[axis + len(self.sizes)]
        total = max(0, (length - 1) // self.strides[axis] * self.strides[axis] + span - length)
        fewer, more = total // 2, total - total // 2
        return (fewer, more) if self.auto_pad == "SAME_UPPER" else (more, fewer)


@dataclass(frozen=True)
class Tap:
    """Where and how to read a layer's input. Layers with equal taps, such as Q, K and V, share statistics."""

    value: str
    is_lookup: bool = False
    depth_axis: int = -1
    window: Window | None = None

    def rows(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(rows, groups, depth), or for a lookup the indices."""
        if self.is_lookup:
            return x.reshape(-1)
        x = x.astype(np.float32, copy=False)
        if self.window:
            return self.window.patches(x, rng)
        x = np.moveaxis(x, self.depth_axis, -1) if x.ndim > 1 else x
        return x.reshape(-1, 1, x.shape[-1])


def sample_rows(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return rows if len(rows) <= count else rows[np.sort(rng.choice(len(rows), count, replace=False))]


def can_watch(model: ir.Model, value: ir.Value) -> bool:
    """A value inside an If or Loop body cannot be made an output."""
    return value.graph is model.graph


def layer_taps(model: ir.Model, layer: Layer) -> tuple[Tap, ...]:
    """The taps of a layer's products and convolutions or, if it has none, of its lookups."""
    uses = [use for use in layer.uses if use.kind != "lookup"] or layer.uses
    taps = [_tap(layer, use) for use in uses if use.axes == layer.axes and can_watch(model, use.activations)]
    groups = [tap.window.groups if tap.window else 1 for tap in taps]
    return tuple(tap for tap, count in zip(taps, groups, strict=True) if count == groups[0])


def _tap(layer: Layer, use: Use) -> Tap:
    node, name = use.node, use.activations.name or ""
    if use.kind == "lookup":
        return Tap(name, is_lookup=True)
    if use.kind == "product":
        return Tap(name, depth_axis=-2 if attribute(node, "transA") else -1)
    if use.kind == "left_product":
        return Tap(name, depth_axis=-1 if attribute(node, "transB") else -2)
    sizes = tuple(layer.array.shape[axis] for axis in use.view[2:])
    window = Window(
        sizes,
        strides=tuple(attribute(node, "strides") or [1] * len(sizes)),
        dilations=tuple(attribute(node, "dilations") or [1] * len(sizes)),
        pads=tuple(attribute(node, "pads") or [0, 0] * len(sizes)),
        auto_pad=attribute(node, "auto_pad", "NOTSET"),
        groups=attribute(node, "group", 1),
    )
    return Tap(name, window=window)


def watch(source: FloatModel, names: Iterable[str], feeds: Iterable[Tensors]) -> Iterator[Tensors]:
    """The named values for each of the feeds. The model runs only as far as it must."""
    model = source.ir.clone()
    values, builder = ir.convenience.create_value_mapping(model.graph), Builder(model)
    copies = {name: ir.node("Identity", [values[name]]) for name in names}
    model.graph.outputs.clear()
    for node in copies.values():
        node.name = node.outputs[0].name = builder.fresh_name("watched")
        model.graph.append(node)
        model.graph.outputs.append(node.outputs[0])
    RemoveUnusedNodesPass()(model)
    for answer in map(load(model, source.variables), feeds):
        yield {name: answer[node.outputs[0].name or ""] for name, node in copies.items()}
