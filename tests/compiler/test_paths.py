"""A path that cannot be used gets our own error, and no file is lost."""

import os

import numpy as np
import pytest

import lowbit
from support.models import linear, normal


@pytest.mark.parametrize(("name", "cause"), [("a" * 300, "too long"), ("a\0b", "not a valid path")])
def test_a_name_that_no_file_could_have(tmp_path, name, cause):
    bad, good = tmp_path / name, tmp_path / "m.lowbit"
    for call in (
        lambda: lowbit.compile(linear(), bad),
        lambda: lowbit.compile(bad, good),
        lambda: lowbit.compile(linear(), good, calibration=bad),
        lambda: lowbit.Runner(bad),
    ):
        with pytest.raises(lowbit.LowbitError, match=cause):
            call()


def test_the_bundle_never_replaces_the_calibration_data_or_a_device(tmp_path):
    data, pipe = tmp_path / "data.npz", tmp_path / "pipe"
    np.savez(data, x=normal(16, 64))
    with pytest.raises(lowbit.LowbitError, match="is the calibration data"):
        lowbit.compile(linear(), data, calibration=data)
    np.testing.assert_array_equal(np.load(data)["x"], normal(16, 64))
    os.mkfifo(pipe)
    with pytest.raises(lowbit.LowbitError, match="a device"):
        lowbit.compile(linear(), pipe)
    assert pipe.is_fifo()


def test_a_web_address_is_not_taken_for_a_file(tmp_path):
    with pytest.raises(lowbit.LowbitError, match="write hf://"):
        lowbit.compile("http://localhost/model.onnx", tmp_path / "m.lowbit")
