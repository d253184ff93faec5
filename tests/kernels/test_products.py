"""MatMul and Gather against float64 NumPy."""

import numpy as np
import pytest

from kernels.oracle import (
    ACTIVATIONS,
    ALPHA,
    BETA,
    FP8,
    FP16,
    FP16_ON_INTEGERS,
    decoded,
    describe,
    error,
    every_format,
    label,
    main_formats,
    normal,
    tolerance,
)
from lowbit.errors import InferenceError, ModelError
from lowbit.formats.base import Grid, Matrix
from lowbit.formats.registry import find_format
from lowbit.kernels.library import helper_threads


@every_format
@pytest.mark.parametrize("exact", [0, 1])
def test_matmul_over_ragged_shapes(run_op, rng, format, exact):
    for rows, depth, columns in [
        (9, 1, 17),
        (1, 257, 33),
        (2, 70, 16),
        (5, 515, 1),
        (19, 64, 130),
        (150, 1030, 40),
    ]:
        matrix, x = format.quantize(normal(rng, columns, depth)), normal(rng, rows, depth)
        y = run_op("MatMul", x, matrix.pack(), exact=exact, **describe(matrix))
        assert error(y, x @ decoded(matrix).T) < tolerance(format, exact), (rows, depth, columns)


@every_format
def test_packing_loses_nothing(rng, format):
    matrix = format.quantize(normal(rng, 37, 101))
    data = matrix.pack()
    assert data.size == format.packed_bytes(37, 101)
    np.testing.assert_array_equal(decoded(format.unpack(data, 37, 101)), decoded(matrix))
    np.testing.assert_allclose(matrix.values(), decoded(matrix), rtol=1e-7)


@pytest.mark.parametrize("name", FP8)
def test_every_fp8_code_is_read_exactly(run_op, name):
    codes = np.zeros((256, 4), np.uint8)
    codes[:, 0] = np.arange(256)
    matrix = Matrix(find_format(name), 1, codes, Grid(np.full((256, 1), 3, np.int8)))
    product = run_op("MatMul", np.ones(1, np.float32), matrix.pack(), exact=1, **describe(matrix))
    np.testing.assert_array_equal(product, decoded(matrix)[:, 0])
    np.testing.assert_array_equal(run_op("Decode", matrix.pack(), **describe(matrix)), decoded(matrix))


@pytest.mark.parametrize(("name", "step"), [("e4m3fnuz", 1 / 16), ("e4m3fn", 1 / 8)])
def test_the_integer_path_keeps_13_bits_of_every_finite_code(run_op, name, step):
    codes = np.full((256, 4), 0x70, np.uint8)
    codes[:, 0] = np.arange(256)
    matrix = Matrix(find_format(name), 4, codes, Grid(np.zeros((256, 1), np.int8)))
    codes[~np.isfinite(decoded(matrix))] = 0
    y = run_op("MatMul", np.array([1, 1, -1, 0], np.float32), matrix.pack(), **describe(matrix))
    np.testing.assert_allclose(y, decoded(matrix)[:, 0], rtol=1e-6, atol=step / 2 * 1.001)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(run_op, sign):
    x = np.full((7, 512), sign, np.float32)
    halves = np.ones((16, 8, 1), np.float16)
    for matrix in (
        find_format("e4m3fnuz").quantize(np.full((16, 512), 240, np.float32)),
        *(
            Matrix(find_format("int4", 64), 512, np.full((16, 512), code, np.uint8), Grid(halves, halves))
            for code in (0, 15)
        ),
    ):
        assert error(run_op("MatMul", x, matrix.pack(), **describe(matrix)), x @ decoded(matrix).T) < 1e-6


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_residual_and_activation(run_op, rng, activation):
    matrix = FP16.quantize(np.ones((19, 1), np.float32))
    extremes = [-1e30, 1e30, -200, 200, -88, 88, np.nan, np.inf, -np.inf]
    x = np.append(np.linspace(-9, 9, 400), extremes).astype(np.float32)[:, None]
    bias, residual = normal(rng, 19), normal(rng, len(x), 19)
    attributes = describe(matrix) | {"activation": activation, "alpha": ALPHA, "beta": BETA}
    with np.errstate(invalid="ignore"):
        expected = ACTIVATIONS[activation]((x + bias + residual).astype(float))
    y = run_op("MatMul", x, matrix.pack(), bias, residual, **attributes)
    np.testing.assert_allclose(y, expected, rtol=1e-6, atol=1e-6)


@every_format
def test_a_row_has_the_same_bits_whatever_its_neighbours_and_the_threads(run_op, rng, format):
    matrix, x = format.quantize(normal(rng, 150, 700)), normal(rng, 160, 700)
    x[3, 5], x[100, 0] = 1e9, np.nan

    def run(rows, threads=1):
        return run_op("MatMul", rows, matrix.pack(), threads=threads, activation="gelu", **describe(matrix))

    whole = run(x)
    np.testing.assert_array_equal(run(x, threads=3), whole)
    for _ in range(20):
        with helper_threads(3):
            np.testing.assert_array_equal(run(x), whole)
    for part in (slice(0, 1), slice(3, 4), slice(2, 6), slice(150, 157), slice(90, 110)):
        np.testing.assert_array_equal(run(x[part]), whole[part])


@main_formats
def test_nan_and_infinity_reach_their_own_rows(run_op, rng, format):
    matrix, x = format.quantize(normal(rng, 20, 100)), normal(rng, 5, 100)
    x[0, 7], x[1, 99], x[2] = np.nan, np.inf, 0
    y = run_op("MatMul", x, matrix.pack(), **describe(matrix))
    np.testing.assert_array_equal(y[:3], x[:3] @ decoded(matrix).T)
    assert error(y[3:], x[3:] @ decoded(matrix).T) < tolerance(format)


@main_formats
@pytest.mark.parametrize("magnitude", [1e-35, 1e-20, 1e-12, 1e17, 1e20, 1e33])
def test_activations_of_any_magnitude(run_op, rng, format, magnitude):
    matrix, x = format.quantize(normal(rng, 20, 100)), normal(rng, 3, 100) * np.float32(magnitude)
    assert error(run_op("MatMul", x, matrix.pack(), **describe(matrix)), x @ decoded(matrix).T) < tolerance(
        format
    )


@main_formats
def test_one_huge_activation_does_not_drown_the_rest(run_op, rng, format):
    w, x = np.abs(normal(rng, 20, 128)), normal(rng, 4, 128)
    w[:, 9], x[:, 9] = 0, 1e5
    matrix = format.quantize(w)
    assert error(run_op("MatMul", x, matrix.pack(), **describe(matrix)), x @ decoded(matrix).T) < 1e-5


@pytest.mark.parametrize("format", [find_format("e4m3fnuz"), FP16_ON_INTEGERS], ids=label)
def test_one_huge_weight_does_not_drown_its_column(run_op, rng, format):
    w, x = normal(rng, 40, 128), normal(rng, 4, 128)
    w[20, 9], x[:, 9] = 30000, 0
    matrix = format.quantize(w)
    y = run_op("MatMul", x, matrix.pack(), **describe(matrix))
    assert error(y[:, 20], x @ decoded(matrix)[20]) < 1e-5


@every_format
def test_gather(run_op, rng, format):
    matrix, indices = format.quantize(normal(rng, 35, 70)), np.array([[0, 34, -1], [-35, 16, 16]])
    y = run_op("Gather", matrix.pack(), indices, **describe(matrix))
    np.testing.assert_allclose(y, decoded(matrix)[indices], rtol=1e-7)
    for index in (35, -36, 2**62):
        with pytest.raises(InferenceError, match=f"index {index} is out of range for a table of 35 rows"):
            run_op("Gather", matrix.pack(), np.array(index), **describe(matrix))


@main_formats
def test_no_rows(run_op, rng, format):
    matrix = format.quantize(normal(rng, 5, 8))
    assert run_op("MatMul", normal(rng, 2, 0, 8), matrix.pack(), **describe(matrix)).shape == (2, 0, 5)
    assert run_op("Gather", matrix.pack(), np.zeros(0, np.int64), **describe(matrix)).shape == (0, 8)


def test_a_damaged_node_is_refused_before_its_weight_is_read(run_op, rng):
    matrix, x = find_format("int4", 64).quantize(normal(rng, 16, 64)), normal(rng, 1, 64)
    data, good = matrix.pack(), describe(matrix)
    with pytest.raises(InferenceError, match="has 576 bytes, but its shape needs 1152"):
        run_op("MatMul", x, data, **good | {"columns": 17})
    with pytest.raises(InferenceError, match="has 63 features, but the weight takes 64"):
        run_op("MatMul", x[:, :63], data, **good)
    with pytest.raises(InferenceError, match="one value for each output"):
        run_op("MatMul", x, data, x, **good)
    with pytest.raises(InferenceError, match="must have the product's shape"):
        run_op("MatMul", x, data, None, x, **good)
    huge = {"format": "fp32", "columns": 2**31 - 1, "depth": 2**31 - 1}  # 2^64 bytes, which wraps to none.
    with pytest.raises(InferenceError, match="too large"):
        run_op("Gather", data[:0], np.zeros(0, np.int64), **huge)
    for damage in (
        {"group_size": 0},
        {"group_size": 48},
        {"depth": -1},
        {"columns": 2**40},
        {"format": "int3"},
    ):
        with pytest.raises(ModelError, match=r"not valid|unknown format"):
            run_op("MatMul", x, data, **good | damage)


def test_weights_that_use_little_of_fp8s_range_keep_their_values(run_op, rng):
    matrix, x = (
        find_format("e4m3fnuz").encode(rng.random((20, 128), np.float32), Grid(np.zeros((20, 1), np.int8))),
        normal(rng, 4, 128),
    )
    assert error(run_op("MatMul", x, matrix.pack(), **describe(matrix)), x @ decoded(matrix).T) < 2e-6
