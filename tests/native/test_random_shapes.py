"""Seeded ragged shapes against float64 NumPy, so that the sanitizers see every edge of every tile."""

import math

import numpy as np
import pytest

from kernels.oracle import ACTIVATIONS, ALPHA, BETA, convolve, decoded, describe, every_format, normal, window
from kernels.oracle import tolerance as rounding_error
from kernels.test_float_operators import attention
from kernels.test_windows import pool
from lowbit.errors import InferenceError

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def size(rng, most):
    """From 1 to ``most``, and as often under 10 as from 10 to 100."""
    return int((most + 1) ** rng.random())


def random_window(rng):
    kernel = [size(rng, 5), size(rng, 5)]
    strides, dilations = rng.choice([1, 1, 2, 3], (2, 2)).tolist()
    geometry = window(kernel, strides, dilations, rng.integers(0, 4, 4).tolist())
    spans = [(kernel[i] - 1) * dilations[i] + 1 - sum(geometry["pads"][i::2]) for i in (0, 1)]
    return geometry, [max(span, 1) + size(rng, most) - 1 for span, most in zip(spans, (5, 24), strict=True)]


def check_product(run_op, rng, op_type, x, matrix, product, **attributes):
    """Checks each output by itself, and that the last row or image is the same alone and on two threads."""
    bias, residual = normal(rng, product.shape[-1]), normal(rng, *product.shape)
    has_bias, has_residual, exact = (rng.random(3) < [0.5, 0.5, 0.25]).tolist()
    activation = str(rng.choice(list(ACTIVATIONS)))
    attributes |= describe(matrix) | {"exact": exact, "activation": activation, "alpha": ALPHA, "beta": BETA}

    def run(rows, threads):
        addends = [bias if has_bias else None, residual[rows] if has_residual else None]
        return run_op(op_type, x[rows], matrix.pack(), *addends, threads=threads, **attributes)

    y = run(slice(None), 1)
    expected = ACTIVATIONS[activation](product + bias * has_bias + residual * has_residual)
    allowed = 6 * rounding_error(matrix.format, exact) * np.linalg.norm(decoded(matrix), axis=1) + 1e-5
    assert y.shape == expected.shape
    assert (np.abs(y - expected) <= allowed).all(), (x.shape, attributes)
    np.testing.assert_array_equal(run(slice(-1, None), 2), y[-1:], str((x.shape, attributes)))


@every_format
def test_matmul(run_op, rng, format):
    for rows in [*range(1, 15), *(size(rng, 320) for _ in range(16))]:
        matrix = format.quantize(normal(rng, size(rng, 200), size(rng, 800)))
        x = normal(rng, rows, matrix.depth)
        check_product(run_op, rng, "MatMul", x, matrix, x @ decoded(matrix).T)


@every_format
def test_conv(run_op, rng, format):
    for trial in range(30):
        geometry, image = random_window(rng)
        channels, columns, group = [
            (size(rng, 70), size(rng, 80), 1),
            (16 * size(rng, 8), size(rng, 80), size(rng, 2)),
            (size(rng, 20), size(rng, 40), size(rng, 5)),
            (1, 1, size(rng, 150)),
        ][trial % 4]
        matrix = format.quantize(normal(rng, columns * group, math.prod(geometry["kernel_shape"]) * channels))
        x = normal(rng, size(rng, 3), *image, channels * group)
        product = convolve(x, matrix, group, **geometry)
        check_product(run_op, rng, "Conv", x, matrix, product, group=group, **geometry)


@every_format
def test_rows_that_are_rounded_once_give_the_same_product(run_op, rng, format):
    for _ in range(6):
        matrix = format.quantize(normal(rng, size(rng, 40), size(rng, 800)))
        x, data, attributes = normal(rng, 1 + size(rng, 50), matrix.depth), matrix.pack(), describe(matrix)
        x[-1, -1] = np.inf
        rounded = run_op("RoundRows", x, threads=2, **attributes)
        shared = run_op("MatMul", x, data, None, None, rounded, **attributes)
        np.testing.assert_array_equal(shared, run_op("MatMul", x, data, **attributes))
    with pytest.raises(InferenceError, match="not those of the input"):
        run_op("MatMul", x, data, None, None, np.append(rounded, np.uint8(0)), **attributes)


@every_format
def test_decode(run_op, rng, format):
    for _ in range(8):
        matrix = format.quantize(normal(rng, size(rng, 40), size(rng, 800)))
        np.testing.assert_allclose(run_op("Decode", matrix.pack(), **describe(matrix)), decoded(matrix), 1e-7)


@pytest.mark.parametrize("reduction", ["max", "mean", "mean_with_padding"])
def test_pool(run_op, rng, reduction):
    for _ in range(60):
        geometry, image = random_window(rng)
        x = normal(rng, size(rng, 3), *image, size(rng, 150))
        y = run_op("Pool", x, reduction=reduction, **geometry)
        np.testing.assert_allclose(y, pool(x, reduction, **geometry), atol=1e-6, err_msg=str(geometry))


def test_attention(run_op, rng):
    for trial in range(80):
        batch, heads, queries, keys, width, value_width = (size(rng, n) for n in (3, 3, 150, 300, 80, 80))
        query, key = normal(rng, batch, queries, heads, width), normal(rng, batch, keys, heads, width)
        value = normal(rng, batch, keys, heads, value_width)
        mask = [None, normal(rng, keys), normal(rng, queries, keys)][trial % 3]
        y = run_op("Attention", query, key, value, mask, scale=width**-0.5)
        np.testing.assert_allclose(y, attention(query, key, value, mask, width**-0.5), atol=1e-5)
        alone = run_op("Attention", query[-1:], key[-1:], value[-1:], mask, scale=width**-0.5, threads=2)
        np.testing.assert_array_equal(alone, y[-1:])


def test_attention_with_empty_axes(run_op, rng):
    def run(queries, keys, width):
        shapes = [(2, queries, 3, width), (2, keys, 3, width), (2, keys, 3, 5)]
        return run_op("Attention", *(np.ones(shape, np.float32) for shape in shapes))

    assert run(0, 4, 8).shape == (2, 0, 3, 5)
    np.testing.assert_array_equal(run(4, 0, 8), np.zeros((2, 4, 3, 5)))
    np.testing.assert_allclose(run(4, 7, 0), np.ones((2, 4, 3, 5)), 1e-6)


def test_layer_norm(run_op, rng):
    for _ in range(60):
        x, residual = normal(rng, 2, 1 + size(rng, 30), size(rng, 800))
        x[0, -1] = np.nan
        scale, bias = normal(rng, 2, x.shape[1])
        centred = (total := x.astype(float) + residual) - total.mean(-1, keepdims=True)
        expected = centred / np.sqrt(total.var(-1, keepdims=True) + 0.01) * scale + bias
        np.testing.assert_allclose(
            run_op("LayerNorm", x, scale, bias, residual, epsilon=0.01), expected, atol=1e-5
        )
