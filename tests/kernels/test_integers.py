"""int8, and fp16 on the integer tiles: no sum saturates or wraps, and every instruction set agrees."""

import os
import subprocess
import sys

import numpy as np
import pytest

from kernels.oracle import FP16, FP16_ON_INTEGERS, INT8, decoded, describe, error, label, normal, tolerance
from lowbit.formats.base import Value
from lowbit.kernels.library import supported_isas
from support.models import build, linear

bounded_formats = pytest.mark.parametrize("format", [INT8, FP16_ON_INTEGERS], ids=label)


def worst_cases(rng, depth):
    """Rows that make large sums with themselves: flat, paired, lopsided or sparse, in either sign."""
    k = np.arange(depth)
    patterns = [k >= 0, k % 4 < 2, k % 4 >= 2, k % 2, (-1) ** k, (-1) ** (k // 2), k % 64 - 20]
    patterns += [(k % 64 < count) * (k % 4 < width) for count in (1, 2, 4, 6, 8, 16) for width in (1, 2, 4)]
    patterns += [(k % 64 < 2) + 0.02, (k % 256 < 15) + 0.02, (k % 256 < 17) + 0.02]
    patterns += [*rng.choice([-1, 1], (4, depth)), *normal(rng, 4, depth), *normal(rng, 4, depth) ** 3]
    rows = np.array(patterns, np.float32)
    return np.concatenate([rows, -rows]) * np.float32(1.999)  # The largest halves of their binade.


@bounded_formats
@pytest.mark.parametrize("depth", [2, 64, 100, 256, 1030])
def test_no_sum_saturates(run_op, rng, format, depth):
    x = worst_cases(rng, depth)
    x = x[x.any(axis=1)]
    for w in (x, x[np.abs(x).min(axis=1) > 0.01]):  # The second has no panel that falls back to floats.
        matrix = format.quantize(w)
        y = run_op("MatMul", x, matrix.pack(), **describe(matrix))
        largest_possible = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
        assert (np.abs(y - x @ decoded(matrix).T) / largest_possible).max() < 1.5 * tolerance(format)


def test_int8_weights_beyond_their_grid_still_do_not_saturate(run_op, rng):
    x = worst_cases(rng, 128)
    matrix = INT8.encode(x * 1000, INT8.grid(normal(rng, *x.shape)))
    y, w = run_op("MatMul", x, matrix.pack(), **describe(matrix)), decoded(matrix)
    largest_possible = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    assert (np.abs(y - x @ w.T) / largest_possible).max() < 1.5 * tolerance(INT8)


@pytest.mark.parametrize("code", [127, -128, 37, -37])
def test_any_int8_codes_that_a_user_writes_are_multiplied_rightly(run_op, rng, code):
    tensors = {"codes": np.full((17, 128), code, np.int8), "scale": np.full((17, 2), 0.5, np.float16)}
    matrix, x = INT8.from_value(Value(tensors), 128, "v"), worst_cases(rng, 128)
    assert error(run_op("MatMul", x, matrix.pack(), **describe(matrix)), x @ decoded(matrix).T) < 2e-6


def test_every_int8_code_is_read_exactly(run_op):
    codes = np.zeros((256, 8), np.int8)
    codes[:, :2] = np.arange(-128, 128)[:, None]
    matrix = INT8.from_value(Value({"codes": codes, "scale": np.ones((256, 1), np.float16)}), 8, "v")
    for exact in (0, 1):
        y = run_op("MatMul", np.ones(8, np.float32), matrix.pack(), exact=exact, **describe(matrix))
        np.testing.assert_allclose(y, 2 * np.arange(-128, 128), rtol=1e-2 * (1 - exact))
    np.testing.assert_array_equal(run_op("Decode", matrix.pack(), **describe(matrix)), codes)


@bounded_formats
def test_each_column_keeps_its_own_precision(run_op, rng, format):
    w, x = normal(rng, 40, 200) * np.logspace(-4, 5, 40, dtype=np.float32)[:, None], normal(rng, 50, 200)
    matrix = format.quantize(w)
    y, expected = run_op("MatMul", x, matrix.pack(), **describe(matrix)), x @ decoded(matrix).T
    errors = [error(y[:, column], expected[:, column]) for column in range(40)]
    assert 2e-5 < min(errors) <= max(errors) < tolerance(format), "The integer tiles ran, and lost little."


def test_fp16_takes_integers_only_if_its_node_asks_and_is_not_exact(run_op, rng):
    matrix, x = FP16.quantize(normal(rng, 40, 200)), normal(rng, 9, 200)
    stored_by_0_1_0 = {name: value for name, value in describe(matrix).items() if name != "integers"}
    for attributes in (stored_by_0_1_0, describe(matrix) | {"integers": 1, "exact": 1}):
        assert error(run_op("MatMul", x, matrix.pack(), **attributes), x @ decoded(matrix).T) < 2e-6


def test_fp16_weights_that_are_not_finite_come_through_the_integer_tiles(run_op, rng):
    w, x = normal(rng, 40, 64).astype(np.float16), normal(rng, 9, 64)
    w[3, 5], w[20, 63] = np.nan, np.inf
    matrix = FP16_ON_INTEGERS.from_value(Value({"x": w}), 64, "v")
    y = run_op("MatMul", x, matrix.pack(), **describe(matrix))
    np.testing.assert_allclose(y, x @ w.astype(float).T, atol=0.02)


@pytest.mark.skipif("LOWBIT_ISA" in os.environ, reason="it runs every instruction set itself")
def test_int8_has_the_same_error_on_every_instruction_set(tmp_path, rng):
    w, x = normal(rng, 330, 70), np.concatenate([normal(rng, 40, 330), worst_cases(rng, 330)])
    compiled = build(tmp_path, linear(w), "int8")
    np.save(tmp_path / "x.npy", x)
    code = "import sys, lowbit, numpy as np; x = np.load('x.npy')\n"
    code += "np.save('y.npy', lowbit.Runner(sys.argv[1]).run({'x': x})['y'])"
    best = compiled.run(x=x)["y"]
    for isa in supported_isas()[1:]:
        command = [sys.executable, "-c", code, compiled.path]
        subprocess.run(command, env=os.environ | {"LOWBIT_ISA": isa}, cwd=tmp_path, check=True)
        y = np.load(tmp_path / "y.npy")
        if isa != "portable":
            np.testing.assert_array_equal(y, best, isa)
        # Without fused multiply-adds, a value near a tie can round the other way.
        assert error(y, x @ w.astype(float)) == pytest.approx(error(best, x @ w.astype(float)), rel=0.01)
