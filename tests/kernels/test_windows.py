"""Conv (dense, grouped and depthwise) and Pool against float64 NumPy. Images are channels-last."""

import math

import numpy as np
import pytest

from kernels.oracle import (
    ACTIVATIONS,
    ALPHA,
    BETA,
    FP16,
    FP32,
    INT8,
    convolve,
    describe,
    error,
    every_format,
    main_formats,
    normal,
    tolerance,
    window,
    windows,
)
from lowbit.errors import InferenceError, ModelError
from lowbit.kernels.library import helper_threads

WINDOWS = [
    window((3, 3), pads=(1, 1, 1, 1)),
    window((1, 1), strides=(2, 2), pads=(0, 1, 0, 0)),
    window((2, 3), strides=(2, 1), dilations=(1, 2), pads=(0, 3, 2, 1)),
    window((5, 5), strides=(2, 3), pads=(2, 2, 2, 2)),
    window((7, 1), dilations=(3, 1), pads=(9, 0, 9, 0)),
]
LAYERS = {  # Input channels, output channels and groups.
    "dense": (64, 21, 1),
    "ragged": (22, 70, 1),
    "first": (3, 18, 1),
    "grey": (1, 5, 1),
    "grouped": (12, 15, 3),
    "wide groups": (128, 44, 2),
    "depthwise": (37, 37, 37),
    "multiplied": (5, 10, 5),
}
every_layer = pytest.mark.parametrize("layer", LAYERS)


def convolution(rng, format, layer, geometry, size=(2, 11, 9)):
    channels, columns, group = layer
    depth = math.prod(geometry["kernel_shape"]) * channels // group
    matrix = format.quantize(normal(rng, columns, depth))
    return normal(rng, *size, channels), matrix, geometry | {"group": group}


@main_formats
@every_layer
def test_conv(run_op, rng, format, layer):
    for geometry in WINDOWS:
        x, matrix, attributes = convolution(rng, format, LAYERS[layer], geometry)
        y = run_op("Conv", x, matrix.pack(), **attributes, **describe(matrix))
        assert error(y, convolve(x, matrix, **attributes)) < tolerance(format, layer == "depthwise"), geometry


@every_format
def test_exact_conv(run_op, rng, format):
    for layer in LAYERS.values():
        x, matrix, attributes = convolution(rng, format, layer, WINDOWS[2], (1, 5, 6))
        y = run_op("Conv", x, matrix.pack(), exact=1, **attributes, **describe(matrix))
        assert error(y, convolve(x, matrix, **attributes)) < 2e-6, layer


@every_format
def test_a_depthwise_window_deeper_than_a_chunk(run_op, rng, format):
    x, matrix, attributes = convolution(rng, format, (18, 18, 18), window((17, 19)), (1, 18, 20))
    y = run_op("Conv", x, matrix.pack(), **attributes, **describe(matrix))
    assert error(y, convolve(x, matrix, **attributes)) < 2e-6


@pytest.mark.parametrize("channels", [2, 15, 16, 17, 33, 48, 63, 64, 65, 100, 130])
def test_every_channel_of_a_depthwise_conv_is_written_once(run_op, rng, channels):
    x, matrix, attributes = convolution(rng, FP32, (channels,) * 3, WINDOWS[0], (1, 4, 5))
    bias, residual = normal(rng, channels), normal(rng, *x.shape)
    y = run_op("Conv", x, matrix.pack(), bias, residual, **attributes, **describe(matrix))
    np.testing.assert_allclose(y, convolve(x, matrix, **attributes) + bias + residual, atol=1e-5)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)])
def test_depthwise_rows_of_every_width_and_padding(run_op, rng, taps, stride):
    for width, left, right in [(7, 3, 3), (13, 1, 1), (14, 2, 0), (23, 0, 0), (31, 0, 4), (1, 9, 9)]:
        geometry = window((2, taps), strides=(1, stride), dilations=(2, 1), pads=(3, left, 1, right))
        x, matrix, attributes = convolution(rng, FP32, (19,) * 3, geometry, (2, 3, width))
        x[1, 2, -1, 5] = np.nan
        y = run_op("Conv", x, matrix.pack(), **attributes, **describe(matrix))
        np.testing.assert_allclose(y, convolve(x, matrix, **attributes), atol=1e-5)


@main_formats
def test_a_pointwise_conv_with_a_row_that_needs_floats(run_op, rng, format):
    x, matrix, attributes = convolution(rng, format, LAYERS["dense"], window((1, 1)))
    x[1, 4, 4, 0] = 1e9
    y = run_op("Conv", x, matrix.pack(), **attributes, **describe(matrix))
    for actual, expected in zip(y, convolve(x, matrix, **attributes), strict=True):
        assert error(actual, expected) < tolerance(format, False)


@pytest.mark.parametrize("layer", ["first", "grouped", "wide groups", "depthwise"])
def test_bias_residual_and_activation(run_op, rng, layer):
    x, matrix, attributes = convolution(rng, FP16, LAYERS[layer], WINDOWS[0], (1, 13, 12))
    product = convolve(x, matrix, **attributes)
    bias, residual = normal(rng, product.shape[3]), normal(rng, *product.shape)
    attributes |= describe(matrix) | {"alpha": ALPHA, "beta": BETA}
    for name, function in ACTIVATIONS.items():
        y = run_op("Conv", x, matrix.pack(), bias, residual, activation=name, **attributes)
        assert error(y, function(product + bias + residual)) < 1e-5, name


@main_formats
@every_layer
def test_an_image_has_the_same_bits_whatever_its_neighbours_and_the_threads(run_op, rng, format, layer):
    x, matrix, attributes = convolution(rng, format, LAYERS[layer], WINDOWS[0], (4, 11, 9))
    x[0, 10, 8, 0], x[1, 4, 4, 0], x[3, 0, 0, -1] = np.nan, 1e9, np.inf

    def run(images, threads=1):
        return run_op("Conv", images, matrix.pack(), threads=threads, **attributes, **describe(matrix))

    whole = run(x)
    with helper_threads(2):
        np.testing.assert_array_equal(run(x), whole)
    np.testing.assert_array_equal(run(x[1:], threads=2), whole[1:])
    np.testing.assert_array_equal(run(x[2:3]), whole[2:3])


@main_formats
@every_layer
def test_nan_and_infinity_reach_the_pixels_and_groups_that_read_them(run_op, rng, format, layer):
    x, matrix, attributes = convolution(rng, format, LAYERS[layer], WINDOWS[0])
    x[0, 0, 8, 0], x[0, 10, 0, -1], x[1, 5, 4, 0] = np.nan, np.inf, -np.inf
    y = run_op("Conv", x, matrix.pack(), **attributes, **describe(matrix))
    expected = convolve(x, matrix, **attributes)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(y[~finite], expected[~finite])
    assert error(y[finite], expected[finite]) < tolerance(format)


@every_layer
def test_no_images_and_images_that_are_all_padding(run_op, rng, layer):
    x, matrix, attributes = convolution(rng, INT8, LAYERS[layer], window((2, 2), pads=(1, 1, 1, 1)))
    attributes |= describe(matrix)
    bias = normal(rng, len(matrix.codes))
    assert run_op("Conv", x[:0], matrix.pack(), **attributes).shape == (0, 12, 10, len(bias))
    y = run_op("Conv", x[:, :0], matrix.pack(), bias, **attributes)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, (2, 1, 10, len(bias))), strict=True)


def test_a_damaged_conv_or_a_wrong_image_is_refused(run_op, rng):
    x, matrix, good = convolution(rng, INT8, LAYERS["grouped"], window((3, 3)))
    data, good = matrix.pack(), good | describe(matrix)
    for image, message in [
        (x[..., :4], "has 4 features"),
        (x[0], "4 dimensions"),
        (x[:, :2], "smaller than"),
    ]:
        with pytest.raises(InferenceError, match=message):
            run_op("Conv", image, data, **good)
    for damage, message in [
        *(({"group": group}, "among the groups") for group in (0, -3, 2, 2**62)),
        ({"kernel_shape": (5, 1)}, "among the window's taps"),
        ({"kernel_shape": (9,)}, "must have 2 values"),
        ({"strides": (0, 1)}, "strides is out of range"),
        ({"dilations": (1, 2**40)}, "dilations is out of range"),
        ({"pads": (0, 0, -1, 0)}, "pads is out of range"),
        ({"auto_pad": "SAME"}, "unknown auto_pad"),
        ({"activation": "mish"}, "unknown activation"),
    ]:
        with pytest.raises(ModelError, match=message):
            run_op("Conv", x, data, **good | damage)


def pool(x, reduction, **geometry):
    if reduction == "max":
        return windows(x, -np.inf, **geometry).max(axis=(4, 5))
    counts = windows(np.ones_like(x), reduction == "mean_with_padding", **geometry).sum(axis=(4, 5))
    with np.errstate(invalid="ignore"):
        return windows(x, 0, **geometry).sum(axis=(4, 5)) / counts


@pytest.mark.parametrize("reduction", ["max", "mean", "mean_with_padding"])
@pytest.mark.parametrize("channels", [1, 16, 37, 85])
def test_pool(run_op, rng, reduction, channels):
    x = normal(rng, 2, 11, 9, channels) - 3  # Padding with zeros would win a maximum.
    x[0, 0, 0, 0], x[0, 6, 4, -1], x[1, 2, 2, 0], x[1, 8, 8, -1] = np.nan, np.nan, np.inf, -np.inf
    for geometry in (WINDOWS[0], WINDOWS[3], WINDOWS[4], window((2, 3), (2, 1), (1, 2), (0, 2, 1, 1))):
        y = run_op("Pool", x, reduction=reduction, **geometry)
        np.testing.assert_allclose(y, pool(x, reduction, **geometry), rtol=1e-6, atol=1e-6)
        np.testing.assert_array_equal(
            run_op("Pool", x[1:], threads=2, reduction=reduction, **geometry), y[1:]
        )


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_pooling_whole_images(run_op, rng, reduction):
    x = normal(rng, 3, 7, 5, 21)
    expected = getattr(x.astype(float), reduction)(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(run_op("Pool", x, reduction=reduction, whole_image=1), expected, atol=1e-6)
    assert run_op("Pool", x[:0], reduction=reduction, whole_image=1).shape == (0, 1, 1, 21)
    assert run_op("Pool", x[..., :0], reduction=reduction, whole_image=1).shape == (3, 1, 1, 0)
    for image, message in [(x[:, :0], "is empty"), (x[0], "4 dimensions")]:
        with pytest.raises(InferenceError, match=message):
            run_op("Pool", image, reduction=reduction, whole_image=1)


def test_the_mean_of_a_large_flat_image_does_not_drift(run_op):
    x = np.full((1, 1024, 1024, 1), 0.1, np.float32)
    np.testing.assert_allclose(run_op("Pool", x, reduction="mean", whole_image=1), 0.1, rtol=3e-5)
