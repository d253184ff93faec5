import struct
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowbit import group_dequantize, group_quantize
from lowbit.errors import InvalidInputError
from lowbit.formats.casts.groups import unpack_codes


def half(value):
    return struct.unpack("e", struct.pack("e", value))[0]


def reference(group):
    """One group's words, scale, bias and decoded values, without NumPy."""
    scale, bias = half((max(group) - min(group)) / 15), half(min(group))
    steps = [round(Fraction(x - bias) / Fraction(scale)) if scale else 0 for x in group]
    codes = [min(max(step, 0), 15) for step in steps]
    digits = "".join(f"{code:x}" for code in codes)
    words = [int(digits[start : start + 4], 16) for start in range(0, len(digits), 4)]
    return words, scale, bias, [half(half(code * scale) + bias) for code in codes]


@settings(derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32 - 1),
    group_size=st.sampled_from([4, 12, 16, 64]),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    centre=st.sampled_from([0, 1, -1000.3]),
    spread=st.sampled_from([0, 1e-7, 1e-3, 1, 5000]),
)
def test_matches_the_reference(seed, group_size, dtype, centre, spread):
    x = np.random.default_rng(seed).normal(centre, spread, (3 * group_size, 2)).astype(dtype).T
    words, scales, biases, values = zip(*map(reference, x.reshape(6, -1).tolist()), strict=True)
    packed, scale, bias = group_quantize(x, group_size)
    np.testing.assert_array_equal(packed, np.uint16(words).reshape(2, 3, -1), strict=True)
    np.testing.assert_array_equal(scale, np.float16(scales).reshape(2, 3, 1), strict=True)
    np.testing.assert_array_equal(bias, np.float16(biases).reshape(2, 3, 1), strict=True)
    decoded = group_dequantize(packed, scale, bias)
    np.testing.assert_array_equal(decoded, np.float16(values).reshape(x.shape), strict=True)


def test_a_large_matrix_gives_back_its_codes():
    rng = np.random.default_rng(0)
    codes = rng.permuted(np.tile(np.arange(16, dtype=np.uint8), (4096, 64, 4)), axis=-1)
    scale = rng.uniform(0.1 / 15, 1 / 15, (4096, 64, 1)).astype(np.float32)
    bias = rng.uniform(-1, 0, (4096, 64, 1)).astype(np.float32)
    packed, found_scale, found_bias = group_quantize(np.float16(codes * scale + bias).reshape(4096, 4096))
    assert np.array_equal(unpack_codes(packed), codes)
    np.testing.assert_allclose(found_scale, scale, rtol=0, atol=1e-3)
    np.testing.assert_allclose(found_bias, bias, rtol=0, atol=1e-3)


def test_ties_go_to_the_even_code():
    assert group_quantize([[0, 0.5, 1.5, 15]], 4)[0].item() == 0x002F


def test_codes_are_clipped_when_the_bias_rounds_past_the_group():
    packed, _, bias = group_quantize([[1000.1, 1000.1, 1000.2, 1000.2, 1000.3, 1000.3, 1000.4, 1000.4]], 4)
    assert (bias.ravel().tolist(), packed.ravel().tolist()) == ([1000, 1000.5], [0xFFFF, 0])


def test_a_constant_group_decodes_to_its_value():
    assert group_dequantize(*group_quantize([[0.1] * 4], 4)).tolist() == [[half(0.1)] * 4]


def test_no_rows():
    assert group_dequantize(*group_quantize(np.zeros((0, 128)))).shape == (0, 128)


def test_dequantize_takes_lists():
    assert group_dequantize([[[0x012F]]], [[[2]]], [[[-1]]]).tolist() == [[-1, 1, 3, 29]]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (group_quantize, ([[0, 1, 2, np.nan]], 4), "NaN or infinity"),
        (group_quantize, ([[0, 1, 2, np.inf]], 4), "NaN or infinity"),
        (group_quantize, ([[1e5] * 4], 4), "float16 cannot hold"),
        (group_quantize, ([[0, 0, 0, 1e5]], 4), "float16 cannot hold"),
        (group_quantize, (np.float16([[-4e4, 0, 0, 4e4]]), 4), "float16 cannot hold"),
        (group_quantize, (np.zeros((1, 100)),), "pad it"),
        (group_quantize, (np.zeros(64),), "reshape it"),
        (group_quantize, (np.zeros((1, 12)), 6), "multiple of 4"),
        (group_quantize, (np.zeros((1, 12)), 0), "multiple of 4"),
        (group_quantize, (np.zeros((1, 12)), 4.0), "pass an integer"),
        (group_dequantize, ([[0]], [[1]], [[0]]), "packed has shape"),
        (group_dequantize, ([[[-1]]], [[[1]]], [[[0]]]), "0 to 65535"),
        (group_dequantize, ([[[0]]], [[1]], [[[0]]]), "scale has shape"),
        (group_dequantize, ([[[0]]], [[[1]]], [[[np.nan]]]), "bias holds NaN"),
        (group_dequantize, ([[[15]]], [[[6e4]]], [[[0]]]), "beyond float16"),
    ],
)
def test_bad_arguments_name_the_fix(function, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        function(*arguments)
