import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formats.casts import fp8_oracle as oracle
from lowbit import from_fp8, to_fp8
from lowbit.errors import InvalidInputError
from lowbit.formats.casts.fp8 import FP8_FORMATS, encode, fp8_format

each_format = pytest.mark.parametrize("name", oracle.FORMATS)


def assert_rounds_as_oracle(codes, x, name, *options):
    """Compare by repr, which tells -0 from 0 and matches NaN with NaN."""
    got = [repr(oracle.decode(code, name)) for code in codes.view(np.uint8).ravel().tolist()]
    assert got == [repr(oracle.rounded(value, name, *options)) for value in x.ravel().tolist()]


def boundaries(name, dtype, log2_scale=0):
    """Every fp8 value and midpoint, their nearest neighbours, and the extremes of the source type."""
    steps = np.array([float(step) for step in oracle.ladder(name)])
    info = np.finfo(dtype)
    with np.errstate(over="ignore"):
        points = (np.r_[steps, (steps[1:] + steps[:-1]) / 2] * 2.0**-log2_scale).astype(dtype)
        near = [np.nextafter(points, dtype(towards)) for towards in (0, np.inf)]
    x = np.concatenate([points, *near, np.array([info.max, info.smallest_subnormal, np.inf, np.nan], dtype)])
    return np.r_[x, -x]


@pytest.mark.parametrize(
    ("name", "bias", "largest", "smallest"),
    [
        ("e4m3fnuz", 8, 240, 2**-10),
        ("e5m2fnuz", 16, 57344, 2**-17),
        ("e4m3fn", 7, 448, 2**-9),
        ("e5m2", 15, 57344, 2**-16),
    ],
)
def test_limits(name, bias, largest, smallest):
    fmt = FP8_FORMATS[name]
    one = bias << int(name[3])  # The code whose exponent field is the bias.
    assert (fmt.values[one], fmt.largest, fmt.values[1]) == (1, largest, smallest)


def test_aliases_and_default():
    assert [fp8_format(alias).name for alias in ("float8_143", "float8_152")] == ["e4m3fnuz", "e5m2fnuz"]
    assert to_fp8([1.0]).dtype == ml_dtypes.float8_e4m3fnuz


@each_format
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("log2_scale", "nan_on_overflow"), [(0, True), (0, False), (-32, True), (31, False)])
def test_every_boundary_rounds_once(name, dtype, log2_scale, nan_on_overflow):
    x = boundaries(name, dtype, log2_scale)
    codes = to_fp8(x, name, log2_scale, nan_on_overflow)
    assert_rounds_as_oracle(codes, x, name, log2_scale, nan_on_overflow)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.floats() | st.floats(-500, 500), max_size=20),
    st.sampled_from(oracle.FORMATS),
    st.integers(-32, 31),
    st.booleans(),
)
def test_any_list_rounds_as_the_oracle(values, name, log2_scale, nan_on_overflow):
    codes = to_fp8(values, name, log2_scale, nan_on_overflow)
    assert_rounds_as_oracle(codes, np.array(values), name, log2_scale, nan_on_overflow)


@each_format
def test_encode_saturates_and_keeps_the_order_of_a_large_strided_array(name):
    x = boundaries(name, np.float32)
    codes = encode(np.tile(x, (100, 1)).T, fp8_format(name))
    assert codes.dtype == np.uint8
    assert (codes == codes[:, :1]).all()
    assert_rounds_as_oracle(codes[:, 0], x, name, 0, False)


@each_format
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("log2_scale", [-32, -9, 0, 31])
def test_every_code_decodes(name, dtype, log2_scale):
    codes = np.arange(256, dtype=np.uint8)
    with np.errstate(over="ignore"):
        expected = np.array([oracle.decode(code, name) * 2.0**log2_scale for code in range(256)], dtype)
    np.testing.assert_array_equal(from_fp8(codes, dtype, log2_scale, name), expected, strict=True)
    typed = codes.view(fp8_format(name).dtype)
    np.testing.assert_array_equal(from_fp8(typed, dtype, log2_scale), expected, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        3.0,
        [[1, -2], [3, 4]],
        np.zeros((0, 3)),
        np.array([1.5, -6], ">f4"),
        np.array([1.5, -6], ">f8"),
        np.array([1.5, -6], ml_dtypes.bfloat16),
        np.array([1.5, -6], ml_dtypes.float8_e5m2),
        np.arange(12, dtype=np.float32).reshape(3, 4)[::-1, ::2],
    ],
)
def test_round_trip_keeps_shape_and_exact_values(x):
    back = from_fp8(to_fp8(x, log2_scale=np.int32(3)), log2_scale=-3)
    np.testing.assert_array_equal(back, np.asarray(x).astype(np.float32), strict=True)


def test_bfloat16_keeps_its_range():
    x = np.array([2.0**30], ml_dtypes.bfloat16)
    assert from_fp8(to_fp8(x, log2_scale=-28)).tolist() == [4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_fp8([1], "e3m4"), "use one of e4m3fnuz"),
        (lambda: to_fp8([1], log2_scale=32), "-32 to 31"),
        (lambda: to_fp8([1], log2_scale=-33), "-32 to 31"),
        (lambda: to_fp8([1], log2_scale=1.0), "pass an integer"),
        (lambda: to_fp8([1], log2_scale=True), "pass an integer"),
        (lambda: to_fp8([1], nan_on_overflow="false"), "true or false"),
        (lambda: to_fp8(["1"]), "pass float16"),
        (lambda: to_fp8([1j]), "pass float16"),
        (lambda: to_fp8(None), "pass float16"),
        (lambda: to_fp8([[1], [1, 2]]), "equal length"),
        (lambda: from_fp8(np.zeros(1, np.uint8)), "their format"),
        (lambda: from_fp8([256], format="e5m2"), "0 to 255"),
        (lambda: from_fp8([1.0], format="e5m2"), "pass uint8"),
        (lambda: from_fp8(to_fp8([1]), format="e5m2"), "leave format out"),
        (lambda: from_fp8(to_fp8([1]), np.int32), "use float16"),
        (lambda: from_fp8(to_fp8([1]), "quad"), "use float16"),
        (lambda: from_fp8(to_fp8([1]), log2_scale=32), "-32 to 31"),
    ],
)
def test_bad_arguments_name_the_fix(call, message):
    with pytest.raises(InvalidInputError, match=message):
        call()
