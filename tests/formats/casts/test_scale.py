import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formats.casts import fp8_oracle as oracle
from lowbit import from_fp8, select_scale, to_fp8
from lowbit.errors import InvalidInputError

SCALES = range(-31, 32)


def round_trip_mse(x, name, log2_scale):
    back = from_fp8(to_fp8(x, name, log2_scale), np.float64, -log2_scale)
    return np.mean((back - x) ** 2)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.floats(-1e11, 1e11) | st.floats(-2, 2), min_size=1, max_size=5), st.data())
def test_mse_is_the_exact_minimum(values, data):
    name = data.draw(st.sampled_from(oracle.FORMATS))
    errors = {scale: oracle.mse(values, name, scale) for scale in SCALES}
    choice = select_scale(values, name)
    best = min(error for error in errors.values() if error is not None)
    assert float(errors[choice.log2_scale]) == pytest.approx(float(best), rel=1e-12, abs=1e-300)
    assert choice.mse == pytest.approx(float(best), rel=1e-12, abs=1e-300)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("distribution", ["standard_normal", "standard_cauchy", "lognormal"])
def test_large_data_matches_brute_force(dtype, distribution):
    x = (getattr(np.random.default_rng(0), distribution)(size=70_000) / 100).astype(dtype)
    errors = [round_trip_mse(x, name, scale) for name in ("e4m3fnuz", "e5m2fnuz") for scale in SCALES]
    choice = select_scale(x)
    assert choice.mse == pytest.approx(np.nanmin(errors), rel=1e-9, abs=0)
    assert choice.mse == pytest.approx(round_trip_mse(x, choice.format, choice.log2_scale), rel=1e-9, abs=0)


@pytest.mark.parametrize("name", oracle.FORMATS)
@pytest.mark.parametrize("values", [[1.0], [1.0, 2.0], [0.3, -7.1], [1 - 2**-50], [2.0**-35], [0.0, -0.0]])
def test_ties_take_the_middle_scale(values, name):
    errors = {scale: oracle.mse(values, name, scale) for scale in SCALES}
    best = min(error for error in errors.values() if error is not None)
    ties = [scale for scale in SCALES if errors[scale] == best]
    choice = select_scale(values, name)
    assert (choice.log2_scale, choice.mse) == (ties[(len(ties) - 1) // 2], pytest.approx(best, 1e-12, 0))


def test_known_answers():
    rng = np.random.default_rng(0)
    assert select_scale([0.00098, 240], "e4m3fnuz").log2_scale == 0
    assert select_scale([2**-17, 57344], "float8_152").log2_scale == 0
    assert select_scale(rng.uniform(32, 64, 1000)).log2_scale < 0
    assert select_scale(rng.uniform(2**-6, 2**-5, 1000)).log2_scale > 0
    assert select_scale([0.001, 255], "e4m3fnuz").mse == pytest.approx(0.5, rel=1e-5)


def test_the_better_format_wins_and_mantissa_bits_break_a_tie():
    assert select_scale([1.0, 2.0]).format == "e4m3fnuz"
    assert select_scale([2**-17, 57344]).format == "e5m2fnuz"
    assert select_scale([1e13]).format == "e5m2fnuz"


@pytest.mark.parametrize("name", oracle.FORMATS)
@pytest.mark.parametrize("peak", [1.0, 240.0, 240.001, 448.0, 3e-5, 1e9, 1e-20])
def test_amax(name, peak):
    values = [-peak, peak / 3]
    scale = min(math.floor(math.log2(oracle.ladder(name)[-2] / peak)), 31)
    choice = select_scale(values, name, "amax")
    assert choice.log2_scale == scale
    assert choice.mse == pytest.approx(oracle.mse(values, name, scale), rel=1e-12, abs=0)


@pytest.mark.parametrize("method", ["mse", "amax"])
def test_zeros_give_scale_zero(method):
    choice = select_scale(np.zeros((2, 3)), method=method)
    assert (choice.format, choice.log2_scale, choice.mse) == ("e4m3fnuz", 0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "empty"),
        (([1, np.nan],), "NaN or infinity"),
        (([1, -np.inf],), "NaN or infinity"),
        (([1e300],), "every scale"),
        (([248 * 2.0**31], "e4m3fnuz", "amax"), "every scale"),
        (([1], "int4"), "not an fp8 format"),
        (([1], None, "max"), "'mse' or 'amax'"),
    ],
)
def test_bad_arguments_name_the_fix(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        select_scale(*arguments)
