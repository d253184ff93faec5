"""int8 groups, against the rules of docs/formats.md written out with Python's own numbers."""

import bisect
import math
import struct

import numpy as np
import pytest

from lowbit import from_int8, select_scale, to_int8
from lowbit.errors import InvalidInputError

HALVES = struct.unpack("31744e", struct.pack("31744H", *range(31744)))  # in order, from 0 to 65504


def larger_norm(group):
    return max(math.hypot(*(x for k, x in enumerate(group) if k % 4 // 2 == half)) for half in (0, 1))


def values(kind, shape):
    rng = np.random.default_rng(0)
    spread = {
        "normal": rng.normal(size=shape),
        "heavy tails": rng.standard_t(1, shape).clip(-6e3, 6e3),
        "equal sizes": rng.choice([-1.0, 1.0], shape),
        "zeros": np.zeros(shape),
    }
    return spread[kind] * 10.0 ** rng.integers(-6, 2, (shape[0], 1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("depth", [1, 7, 9, 33, 64, 65, 200])
@pytest.mark.parametrize("kind", ["normal", "heavy tails", "equal sizes", "zeros"])
def test_groups_follow_the_documented_rules(kind, depth, dtype):
    x = values(kind, (6, depth)).astype(dtype)
    codes, scale = to_int8(x)
    decoded = from_int8(codes, scale)
    assert (codes.dtype, scale.dtype, decoded.dtype) == (np.int8, np.float16, np.float32)
    assert (codes.shape, scale.shape) == (x.shape, (6, math.ceil(depth / 64)))
    for (row, index), step in np.ndenumerate(np.float64(scale)):
        group, found, back = (a[row, 64 * index : 64 * index + 64].tolist() for a in (x, codes, decoded))
        least = max(max(map(abs, group)) / 127, larger_norm(group) / 205)
        assert step >= least * (1 - 1e-6)
        assert step == 0 or HALVES[bisect.bisect_left(HALVES, step) - 1] < least * (1 + 1e-6)
        assert max(map(abs, found)) <= 127
        assert larger_norm(found) <= 208
        assert back == [code * step for code in found]
        assert all(abs(a - b) <= step * 0.5001 for a, b in zip(group, back, strict=True))


def test_ties_go_to_even_codes_and_lists_are_taken():
    codes, scale = to_int8([[127, 0.5, 1.5, -2.5]])
    assert (codes.tolist(), scale.tolist()) == ([[127, 0, 2, -2]], [[1]])
    assert from_int8([[-128, 3]], [[0.5]]).tolist() == [[-64, 1.5]]


def test_rows_are_independent_of_one_another_and_of_the_layout():
    x = values("normal", (3000, 50))
    for whole, part in zip(to_int8(np.asfortranarray(x)), to_int8(x[1300:1400]), strict=True):
        assert np.array_equal(whole[1300:1400], part)
    assert from_int8(*to_int8(x[:0])).shape == (0, 50)


@pytest.mark.parametrize("method", ["mse", "amax"])
def test_select_scale_gives_the_error_of_the_round_trip(method):
    x = values("normal", (700, 100)).T.astype(np.float32)
    codes, scale = to_int8(x)
    expected = np.mean((codes * np.float64(scale).repeat(64, axis=1)[:, :700] - x) ** 2)
    choice = select_scale(x, "int8", method)
    assert (choice.format, choice.log2_scale, choice.mse) == ("int8", 0, pytest.approx(expected, rel=1e-9))


@pytest.mark.parametrize(
    ("function", "arguments", "phrase"),
    [
        (to_int8, ([1.0, 2.0],), "matrix"),
        (to_int8, ([[]],), "at least one column"),
        (to_int8, ([["a"]],), "float16"),
        (to_int8, ([[1, np.nan]],), "NaN"),
        (to_int8, ([[1e7]],), "too large"),
        (to_int8, ([[1e300]],), "too large"),
        (from_int8, ([[0.5]], [[1]]), "pass int8"),
        (from_int8, (np.uint8([[200]]), [[1]]), "-128 to 127"),
        (from_int8, ([[1] * 65], [[1]]), r"pass \(1, 2\)"),
        (from_int8, ([[1]], [[1e6]]), "infinity"),
        (select_scale, (np.zeros((0, 4)), "int8"), "empty"),
    ],
)
def test_bad_arguments_are_named(function, arguments, phrase):
    with pytest.raises(InvalidInputError, match=phrase):
        function(*arguments)
