"""Every later release opens a bundle of format 2, and gets these answers from it."""

import json
import zipfile

import numpy as np
import pytest

import lowbit
from bundle import format_2
from bundle.format_2 import ALPHA, BETA, CODES, DEPTHWISE, FLOATS, FULL_CODES, HALVES, SCALES, int8_values
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.variables import load_value
from lowbit.cli.main import app
from lowbit.compiler.export import export_bundle
from lowbit.report.data import read_report
from support.models import error, normal, stock

FEEDS = {"x": normal(2, 3, 3, 140), "ids": np.array([17, 0, -3])}
TOLERANCES = {"int8_integers": 0.02, "fp16_integers": 1e-3}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return format_2.write(tmp_path_factory.mktemp("format") / "second.lowbit")


def expected_answers():
    x = np.float64(FEEDS["x"])
    y, padded = x @ int8_values(CODES).T, np.pad(x, [(0, 0), (1, 0), (1, 1), (0, 0)])

    def windows(rows, columns):
        return np.pad(x, [(0, 0), rows, columns, (0, 0)], constant_values=np.nan).reshape(2, 2, 2, 2, 2, -1)

    return {
        "int8": y,
        "int8_integers": y,
        "variable": x @ int8_values(FULL_CODES).T,
        "rows": int8_values(CODES)[FEEDS["ids"]],
        "fp16": x @ HALVES.T,
        "fp16_integers": x @ HALVES.T,
        "grouped": np.concatenate([x[..., :70] @ FLOATS[:9].T, x[..., 70:] @ FLOATS[9:].T], -1),
        "depthwise": sum(
            padded[:, i : i + 3, j : j + 3] * DEPTHWISE[:, 3 * i + j] for i in range(2) for j in range(3)
        ),
        "whole_image": x.mean((1, 2), keepdims=True),
        "ceil_mode": np.nanmax(windows((0, 1), (0, 1)), (2, 4)),
        "max": np.nanmax(windows((1, 0), (0, 1)), (2, 4)),
        "mean": np.nanmean(windows((1, 0), (0, 1)), (2, 4)),
        "mean_with_padding": np.nansum(windows((1, 0), (0, 1)), (2, 4)) / 4,
        "silu": y / (1 + np.exp(-y)),
        "sigmoid": 1 / (1 + np.exp(-y)),
        "hard_swish": y * np.clip(ALPHA * y + BETA, 0, 1),
        "hard_sigmoid": np.clip(ALPHA * y + BETA, 0, 1),
        "clip": np.clip(y, ALPHA, BETA),
    }


@pytest.mark.parametrize("way", ["run", "export"])
def test_its_answers(path, tmp_path, way):
    if way == "run":
        answers = lowbit.Runner(path).run(FEEDS)
    else:
        answers = stock(*export_bundle(open_bundle(path), tmp_path / "second.onnx"), FEEDS)
    for name, expected in expected_answers().items():
        assert error(answers[f"y_{name}"], expected) < TOLERANCES.get(name, 2e-6), name


def test_its_report_and_variable(path):
    bundle = open_bundle(path)
    assert read_report(bundle).fp16_as_integers
    (spec,) = bundle.manifest.variables
    tensors = load_value(spec, bundle.member(spec.member)).tensors
    np.testing.assert_array_equal(tensors["codes"], FULL_CODES)
    np.testing.assert_array_equal(tensors["scale"], SCALES)


def test_the_compiler_writes_it_so_that_a_reader_of_format_1_refuses(tmp_path):
    app(["example", "matmul-add", "-o", str(tmp_path / "new.lowbit")], standalone_mode=False)
    with zipfile.ZipFile(tmp_path / "new.lowbit") as archive:
        assert json.loads(archive.read("manifest.json"))["format_version"] == 2
