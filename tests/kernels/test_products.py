"""MatMul, Conv and Gather against float64 NumPy, on weights that ml_dtypes and NumPy decode."""

import math

import ml_dtypes
import numpy as np
import pytest

from lowbit.errors import InferenceError, ModelError
from lowbit.kernels.layout import pack, packed_bytes, unpack
from lowbit.kernels.library import helper_threads
from lowbit.kernels.matrix import Encoding, Matrix, quantize

FP8 = ["e4m3fnuz", "e4m3fn", "e5m2fnuz", "e5m2"]
ENCODINGS = [
    Encoding("fp16"),
    *map(Encoding, FP8),
    *(Encoding("int4", size) for size in (16, 32, 64, 128, 256)),
]
MAIN = [Encoding("fp16"), Encoding("e4m3fnuz"), Encoding("int4", 64)]
every_encoding = pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda e: f"{e.format}-{e.group_size}")
main_encodings = pytest.mark.parametrize("encoding", MAIN, ids=lambda e: e.format)


def decoded(matrix):
    if matrix.encoding.format == "int4":
        groups = matrix.codes.reshape(*matrix.scale.shape[:2], -1) * matrix.scale.astype(float) + matrix.bias
        return groups.reshape(matrix.codes.shape)[:, : matrix.depth]
    codes = matrix.codes
    if matrix.encoding.format != "fp16":
        codes = codes.view(getattr(ml_dtypes, f"float8_{matrix.encoding.format}"))
    return codes.astype(float)[:, : matrix.depth] / 2.0 ** matrix.log2_scale.astype(float)


def describe(matrix):
    encoding = matrix.encoding
    return {
        "format": encoding.format,
        "group_size": encoding.group_size,
        "columns": len(matrix.codes),
        "depth": matrix.depth,
    }


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def tolerance(encoding, exact=False):
    """Relative L2: float32 sums, 12-bit activations, or 8-bit activations."""
    if exact or encoding.format in ("fp16", "e5m2", "e5m2fnuz"):
        return 2e-6
    return 1.5e-2 if encoding.format == "int4" else 1.5e-3


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@every_encoding
@pytest.mark.parametrize("exact", [0, 1])
def test_matmul_over_ragged_shapes(run_op, rng, encoding, exact):
    for rows, depth, columns in [
        (9, 1, 17),
        (1, 257, 33),
        (2, 70, 16),
        (5, 515, 1),
        (19, 64, 130),
        (150, 1030, 40),
    ]:
        matrix, x = quantize(normal(rng, columns, depth), encoding), normal(rng, rows, depth)
        y = run_op("MatMul", x, pack(matrix), exact=exact, **describe(matrix))
        assert error(y, x @ decoded(matrix).T) < tolerance(encoding, exact), (rows, depth, columns)


@every_encoding
def test_packing_loses_nothing(rng, encoding):
    matrix = quantize(normal(rng, 37, 101), encoding)
    data = pack(matrix)
    assert data.size == packed_bytes(encoding, 37, 101)
    np.testing.assert_array_equal(decoded(unpack(data, encoding, 37, 101)), decoded(matrix))
    np.testing.assert_allclose(matrix.values(), decoded(matrix), rtol=1e-7)


@pytest.mark.parametrize("name", FP8)
def test_every_fp8_code_is_read_exactly(run_op, name):
    codes = np.zeros((256, 4), np.uint8)
    codes[:, 0] = np.arange(256)
    matrix = Matrix(Encoding(name), 1, codes, log2_scale=np.full((256, 1), 3, np.int8))
    product = run_op("MatMul", np.ones(1, np.float32), pack(matrix), exact=1, **describe(matrix))
    np.testing.assert_array_equal(product, decoded(matrix)[:, 0])
    np.testing.assert_array_equal(run_op("Decode", pack(matrix), **describe(matrix)), decoded(matrix))


@pytest.mark.parametrize(("name", "step"), [("e4m3fnuz", 1 / 16), ("e4m3fn", 1 / 8)])
def test_the_integer_path_keeps_13_bits_of_every_finite_code(run_op, name, step):
    codes = np.full((256, 4), 0x70, np.uint8)
    codes[:, 0] = np.arange(256)
    matrix = Matrix(Encoding(name), 4, codes, log2_scale=np.zeros((256, 1), np.int8))
    codes[~np.isfinite(decoded(matrix))] = 0
    y = run_op("MatMul", np.array([1, 1, -1, 0], np.float32), pack(matrix), **describe(matrix))
    np.testing.assert_allclose(y, decoded(matrix)[:, 0], rtol=1e-6, atol=step / 2 * 1.001)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(run_op, sign):
    x = np.full((7, 512), sign, np.float32)
    halves = np.ones((16, 8, 1), np.float16)
    for matrix in (
        quantize(np.full((16, 512), 240, np.float32), Encoding("e4m3fnuz")),
        *(
            Matrix(Encoding("int4", 64), 512, np.full((16, 512), code, np.uint8), scale=halves, bias=halves)
            for code in (0, 15)
        ),
    ):
        assert error(run_op("MatMul", x, pack(matrix), **describe(matrix)), x @ decoded(matrix).T) < 1e-6


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", lambda x: max(x, 0)),
        ("gelu", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        ("gelu_tanh", lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_bias_residual_and_activation(run_op, rng, activation, function):
    matrix = quantize(np.ones((19, 1), np.float32), Encoding("fp16"))
    x = np.append(np.linspace(-9, 9, 400), [-1e30, 1e30, -200, 200]).astype(np.float32)[:, None]
    bias, residual = normal(rng, 19), normal(rng, len(x), 19)
    y = run_op("MatMul", x, pack(matrix), bias, residual, activation=activation, **describe(matrix))
    expected = np.vectorize(function, otypes=[float])((x + bias + residual).astype(float))
    np.testing.assert_allclose(y, expected, rtol=1e-6, atol=1e-6)


@every_encoding
def test_a_row_has_the_same_bits_whatever_its_neighbours_and_the_threads(run_op, rng, encoding):
    matrix, x = quantize(normal(rng, 150, 700), encoding), normal(rng, 160, 700)
    x[3, 5], x[100, 0] = 1e9, np.nan

    def run(rows, threads=1):
        return run_op("MatMul", rows, pack(matrix), threads=threads, activation="gelu", **describe(matrix))

    whole = run(x)
    np.testing.assert_array_equal(run(x, threads=3), whole)
    for _ in range(20):
        with helper_threads(3):
            np.testing.assert_array_equal(run(x), whole)
    for part in (slice(0, 1), slice(3, 4), slice(2, 6), slice(150, 157), slice(90, 110)):
        np.testing.assert_array_equal(run(x[part]), whole[part])


@main_encodings
def test_nan_and_infinity_reach_their_own_rows(run_op, rng, encoding):
    matrix, x = quantize(normal(rng, 20, 100), encoding), normal(rng, 5, 100)
    x[0, 7], x[1, 99], x[2] = np.nan, np.inf, 0
    y = run_op("MatMul", x, pack(matrix), **describe(matrix))
    np.testing.assert_array_equal(y[:3], x[:3] @ decoded(matrix).T)
    assert error(y[3:], x[3:] @ decoded(matrix).T) < tolerance(encoding)


@main_encodings
@pytest.mark.parametrize("magnitude", [1e-35, 1e-20, 1e20, 1e33])
def test_activations_of_any_magnitude(run_op, rng, encoding, magnitude):
    matrix, x = quantize(normal(rng, 20, 100), encoding), normal(rng, 3, 100) * np.float32(magnitude)
    assert error(run_op("MatMul", x, pack(matrix), **describe(matrix)), x @ decoded(matrix).T) < tolerance(
        encoding
    )


@main_encodings
def test_one_huge_activation_does_not_drown_the_rest(run_op, rng, encoding):
    w, x = np.abs(normal(rng, 20, 128)), normal(rng, 4, 128)
    w[:, 9], x[:, 9] = 0, 1e5
    matrix = quantize(w, encoding)
    assert error(run_op("MatMul", x, pack(matrix), **describe(matrix)), x @ decoded(matrix).T) < 1e-5


def test_one_huge_weight_does_not_drown_its_column(run_op, rng):
    w, x = normal(rng, 40, 128), normal(rng, 4, 128)
    w[20, 9], x[:, 9] = 30000, 0
    matrix = quantize(w, Encoding("e4m3fnuz"))
    y = run_op("MatMul", x, pack(matrix), **describe(matrix))
    assert error(y[:, 20], x @ decoded(matrix)[20]) < 1e-5


@main_encodings
@pytest.mark.parametrize(
    ("kernel", "strides", "dilations", "pads"),
    [
        ((3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
        ((1, 1), (2, 2), (1, 1), (0, 0, 0, 0)),
        ((2, 3), (2, 1), (1, 2), (0, 3, 2, 1)),
    ],
)
def test_conv(run_op, rng, encoding, kernel, strides, dilations, pads):
    matrix, x = quantize(normal(rng, 21, math.prod(kernel) * 64), encoding), normal(rng, 2, 11, 9, 64)
    padded = np.pad(x, ((0, 0), pads[::2], pads[1::2], (0, 0)))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    expected = np.einsum("byxcij,nijc->byxn", windows, decoded(matrix).reshape(21, *kernel, 64))
    window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    y = run_op("Conv", x, pack(matrix), **window, **describe(matrix))
    assert error(y, expected) < tolerance(encoding)
    np.testing.assert_array_equal(
        run_op("Conv", x[1:], pack(matrix), threads=2, **window, **describe(matrix)), y[1:]
    )


@every_encoding
def test_gather(run_op, rng, encoding):
    matrix, indices = quantize(normal(rng, 35, 70), encoding), np.array([[0, 34, -1], [-35, 16, 16]])
    y = run_op("Gather", pack(matrix), indices, **describe(matrix))
    np.testing.assert_allclose(y, decoded(matrix)[indices], rtol=1e-7)
    for index in (35, -36, 2**62):
        with pytest.raises(InferenceError, match=f"index {index} is out of range for a table of 35 rows"):
            run_op("Gather", pack(matrix), np.array(index), **describe(matrix))


@main_encodings
def test_no_rows(run_op, rng, encoding):
    matrix = quantize(normal(rng, 5, 8), encoding)
    assert run_op("MatMul", normal(rng, 2, 0, 8), pack(matrix), **describe(matrix)).shape == (2, 0, 5)
    assert run_op("Gather", pack(matrix), np.zeros(0, np.int64), **describe(matrix)).shape == (0, 8)


def test_a_damaged_node_is_refused_before_its_weight_is_read(run_op, rng):
    matrix, x = quantize(normal(rng, 16, 64), Encoding("int4", 64)), normal(rng, 1, 64)
    data, good = pack(matrix), describe(matrix)
    with pytest.raises(InferenceError, match="has 576 bytes, but its shape needs 1152"):
        run_op("MatMul", x, data, **good | {"columns": 17})
    with pytest.raises(InferenceError, match="has 63 features, but the weight takes 64"):
        run_op("MatMul", x[:, :63], data, **good)
    with pytest.raises(InferenceError, match="one value for each output"):
        run_op("MatMul", x, data, x, **good)
    with pytest.raises(InferenceError, match="must have the product's shape"):
        run_op("MatMul", x, data, None, x, **good)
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
        quantize(rng.random((20, 128), np.float32), Encoding("e4m3fnuz"), log2_scale=0),
        normal(rng, 4, 128),
    )
    assert error(run_op("MatMul", x, pack(matrix), **describe(matrix)), x @ decoded(matrix).T) < 2e-6
