"""Casts and groups whose answers come from Graphcore's own tests and from ml_dtypes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from lowbit import group_quantize, to_fp8


@pytest.fixture(scope="module")
def vectors():
    if not os.environ.get("LOWBIT_TEST_DATA"):
        pytest.skip("LOWBIT_TEST_DATA does not name the folder of public test data")
    return json.loads(Path(os.environ["LOWBIT_TEST_DATA"], "vectors.json").read_text())


def test_casts(vectors):
    assert vectors["casts"]
    for case in vectors["casts"]:
        dtype = np.dtype(case["input_dtype"])
        x = np.array(case["input_bits"], f"u{dtype.itemsize}").view(dtype)
        result = to_fp8(x, case["format"], case["log2_scale"], case["nan_on_overflow"])
        assert result.view(np.uint8) == case["byte"], case


def test_groups(vectors):
    assert vectors["groups"]
    for case in vectors["groups"]:
        packed, scale, bias = group_quantize(np.float16([case["input"]]), case["group_size"])
        assert packed.ravel().tolist() == case["packed"]
        assert (scale.item(), bias.item()) == (case["scale"], case["bias"])
