"""Captures each layer's input from the running fp32 model, as rows that match the weight's depth."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lowbit.compiler.frontend.model import FloatModel
from lowbit.compiler.graph import Builder, attribute
from lowbit.compiler.quantization.layers import Layer, Use, Window
from lowbit.compiler.serialize import load
from lowbit.runtime.batching import Tensors

_MOST_PATCH_VALUES = 1 << 22


def _patches(window: Window, x: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """im2col, as (positions, groups, depth) with channels last. A large image's positions are sampled."""
    count, groups, channels = len(window.sizes), window.groups, x.shape[1]
    pads = [window.pads(axis, x.shape[2 + axis]) for axis in range(count)]
    image = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *pads, (0, 0)])
    views = sliding_window_view(image, list(map(window.span, range(count))), tuple(range(1, count + 1)))
    views = views[tuple(slice(None, None, s) for s in (1, *window.strides, 1, *window.dilations))]
    views = np.moveaxis(views, count + 1, -1)
    grid, width = views.shape[: count + 1], channels * int(np.prod(window.sizes))
    positions = sample_rows(np.arange(np.prod(grid)), max(1, min(most, _MOST_PATCH_VALUES // width)), rng)
    patches = views[np.unravel_index(positions, grid)]
    patches = patches.reshape(len(positions), width // channels, groups, channels // groups)
    return np.asarray(patches.swapaxes(1, 2).reshape(len(positions), groups, width // groups))


@dataclass(frozen=True)
class Tap:
    """Where and how to read a layer's input. Layers with equal taps, such as Q, K and V, share statistics."""

    value: str
    is_lookup: bool = False
    depth_axis: int = -1
    window: Window | None = None

    def rows(self, x: np.ndarray, most_patches: int, rng: np.random.Generator) -> np.ndarray:
        """(rows, groups, depth), or for a lookup the indices."""
        if self.is_lookup:
            return x.reshape(-1)
        x = x.astype(np.float32, copy=False)
        if self.window:
            return _patches(self.window, x, most_patches, rng)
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
    return Tap(name, window=layer.window(use))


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
