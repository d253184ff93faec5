"""What the kernels should compute, in float64 NumPy, on weights that ml_dtypes and NumPy decode."""

import math

import ml_dtypes
import numpy as np
import pytest

from lowbit.formats.fp16 import Fp16
from lowbit.formats.registry import find_format


class Fp16OnIntegers(Fp16):
    """fp16 in a node that asks for the integer tiles."""


FP8 = ["e4m3fnuz", "e4m3fn", "e5m2fnuz", "e5m2"]
FP32, FP16, INT8, FP16_ON_INTEGERS = *map(find_format, ("fp32", "fp16", "int8")), Fp16OnIntegers()
MAIN = [FP16, FP16_ON_INTEGERS, find_format("e4m3fnuz"), INT8, find_format("int4", 64)]
OTHERS = [FP32, *map(find_format, FP8[1:]), *(find_format("int4", size) for size in (16, 32, 128, 256))]


def label(format):
    return f"{format.name}-{'integers' if format is FP16_ON_INTEGERS else format.group_size}"


every_format = pytest.mark.parametrize("format", MAIN + OTHERS, ids=label)
main_formats = pytest.mark.parametrize("format", MAIN, ids=label)


def decoded(matrix):
    codes, scale, name = matrix.codes, matrix.grid.scale.astype(float), matrix.format.name
    if name == "int4":
        groups = codes.reshape(*scale.shape[:2], -1) * scale + matrix.grid.bias
        return groups.reshape(codes.shape)[:, : matrix.depth]
    if name == "int8":
        return codes[:, : matrix.depth] * scale.repeat(64, axis=1)[:, : matrix.depth]
    if name in FP8:
        codes = codes.view(getattr(ml_dtypes, f"float8_{name}"))
    return codes.astype(float)[:, : matrix.depth] / 2.0**scale


def describe(matrix):
    format = matrix.format
    return {
        "format": format.name,
        "group_size": format.group_size,
        "columns": len(matrix.codes),
        "depth": matrix.depth,
        "integers": int(format is FP16_ON_INTEGERS),
    }


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def tolerance(format, exact=False):
    """Relative L2: float32 sums, 8-bit activations, or 13-bit weights and at least 12-bit activations."""
    if exact or (format.name in ("fp32", "fp16", "e5m2", "e5m2fnuz") and format is not FP16_ON_INTEGERS):
        return 2e-6
    return {"int4": 1.5e-2, "int8": 1.8e-2, "fp16": 8e-4}.get(format.name, 1.5e-3)


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ALPHA, BETA = 0.25, 0.625
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "hard_sigmoid": lambda x: np.clip(ALPHA * x + BETA, 0, 1),
    "hard_swish": lambda x: x * np.clip(ALPHA * x + BETA, 0, 1),
    "clip": lambda x: np.clip(x, ALPHA, BETA),
}


def window(kernel_shape, strides=(1, 1), dilations=(1, 1), pads=(0, 0, 0, 0)):
    return {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}


def windows(x, fill, kernel_shape, strides, dilations, pads):
    """Of channels-last images, as (image, y, x, channel, down, across)."""
    padded = np.pad(x.astype(float), ((0, 0), pads[::2], pads[1::2], (0, 0)), constant_values=fill)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel_shape, dilations, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    return every[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]


def convolve(x, matrix, group=1, **window):
    taps = windows(x, 0, **window)
    taps = taps.reshape(*taps.shape[:3], group, -1, *taps.shape[4:])
    weights = decoded(matrix).reshape(group, -1, *window["kernel_shape"], x.shape[3] // group)
    return np.einsum("byxgcij,gnijc->byxgn", taps, weights).reshape(*taps.shape[:3], -1)
