"""Numbers become the model's types when nothing is lost but float precision."""

import ml_dtypes
import numpy as np
import pytest

from lowbit_client import InvalidInputError
from lowbit_client.codec import DTYPES
from lowbit_client.convert import convert


@pytest.mark.parametrize(
    ("value", "datatype", "expected"),
    [
        ([[1, 2.5]], "FP32", [[1.0, 2.5]]),
        (np.float64([0.1, 1e-60, np.inf]), "FP32", [0.10000000149011612, 0.0, np.inf]),
        ([2**70], "FP64", [2.0**70]),
        (np.array([1.5], ">f4"), "FP32", [1.5]),
        (np.array([1.5], np.longdouble), "FP16", [1.5]),
        (np.array([1.5], ml_dtypes.bfloat16), "FP32", [1.5]),
        (np.array([3], ml_dtypes.float8_e5m2), "INT8", [3]),
        (np.int32([1, -2]), "INT64", [1, -2]),
        (np.longlong([7]), "INT64", [7]),
        (np.float32([3, -0.0]), "INT32", [3, 0]),
        ([2**63 - 1, 1.0], "INT64", [2**63 - 1, 1]),
        ([2**64 - 1, 0], "UINT64", [2**64 - 1, 0]),
        ([np.float32([1, 2]), np.int8([3, 4])], "INT64", [[1, 2], [3, 4]]),
        ([True, False], "INT64", [1, 0]),
        ([0, 1.0], "BOOL", [False, True]),
        (range(2), "UINT8", [0, 1]),
        (7, "INT16", 7),
        ([], "INT32", []),
        ([b"n\xc3\xa9", "x\0"], "BYTES", ["né", "x\0"]),
        (np.array([["ab"]]), "BYTES", [["ab"]]),
    ],
)
def test_what_converts(value, datatype, expected):
    array = convert("x", value, datatype)
    assert (array.dtype, array.tolist()) == (DTYPES[datatype], expected)


@pytest.mark.parametrize(
    ("value", "datatype"),
    [
        ([1.5], "INT32"),
        ([np.nan], "INT64"),
        (np.float32([np.inf]), "INT64"),
        ([2**31], "INT32"),
        (np.float64([2.0**63]), "INT64"),
        ([2**64], "UINT64"),
        ([-1], "UINT8"),
        (np.uint64([2**63]), "INT64"),
        ([2], "BOOL"),
        ([1e39], "FP32"),
        ([70000], "FP16"),
        ([10**400], "FP64"),
        ([1j], "FP32"),
        (["1"], "FP32"),
        ([None], "FP32"),
        ({"a": 1}, "FP32"),
        ([[1, 2], [3]], "INT64"),
        (np.array(["2026-01-01"], "datetime64[D]"), "INT64"),
        ([1], "BYTES"),
        ([b"\xff"], "BYTES"),
        (["\ud800"], "BYTES"),
        ([["a"], ["b", "c"]], "BYTES"),
    ],
)
def test_what_would_change_is_refused_by_name(value, datatype):
    with pytest.raises(InvalidInputError, match="'pixels'"):
        convert("pixels", value, datatype)


def test_an_array_of_the_right_type_is_not_copied():
    array = np.ones(4, np.float32)
    assert np.shares_memory(convert("x", array, "FP32"), array)
