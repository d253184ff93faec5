"""Every release opens a bundle of format 1, and gets these answers from it."""

import ml_dtypes
import numpy as np
import pytest

import lowbit
from bundle import format_1
from bundle.format_1 import FORMATS, SHIFT, values
from lowbit.bundle.reader import open_bundle
from lowbit.bundle.variables import load_value
from lowbit.compiler.export import export_bundle
from lowbit.report.data import read_report
from support.models import error, normal, stock

FEEDS = {"x": normal(2, 3, 3, 32), "ids": np.array([17, 0, -3])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return format_1.write(tmp_path_factory.mktemp("format") / "first.lowbit")


def expected_answers():
    x = np.float64(FEEDS["x"])
    products = {name: x @ values(name).T for name in FORMATS}
    both, weights = products["fp16"] + products["int4"], np.exp(np.einsum("bqhs,bkhs->bhqk", x, x) / 8)
    unit = (both - both.mean(-1, keepdims=True)) / np.sqrt(both.var(-1, keepdims=True) + 0.5)
    return products | {
        "fast": products["int4"],
        "fused": np.maximum(both + SHIFT, 0),
        "conv": np.pad(products["fp16"], [(0, 0), (0, 0), (1, 0), (0, 0)])[:, ::2],
        "rows": values("e4m3fn")[FEEDS["ids"]],
        "table": values("int4"),
        "rounded": np.float64((FEEDS["x"] * 8).astype(ml_dtypes.float8_e4m3fnuz)) / 8,
        "attended": np.einsum("bhqk,bkhs->bqhs", weights / weights.sum(-1, keepdims=True), x),
        "normed": unit * SHIFT + SHIFT,
    }


@pytest.mark.parametrize("way", ["run", "export"])
def test_its_answers(path, tmp_path, way):
    if way == "run":
        answers = lowbit.Runner(path).run(FEEDS)
    else:
        answers = stock(*export_bundle(open_bundle(path), tmp_path / "first.onnx"), FEEDS)
    for name, expected in expected_answers().items():
        assert error(answers[f"y_{name}"], expected) < (0.02 if name == "fast" else 1e-6), name


def test_its_fp16_products_stay_in_floats_as_its_report_says(tmp_path):
    path = format_1.write(tmp_path / "inexact.lowbit", format_1.GRAPH.replace("exact = 1", "exact = 0"))
    assert not read_report(open_bundle(path)).fp16_as_integers
    assert error(lowbit.Runner(path).run(FEEDS)["y_fp16"], expected_answers()["fp16"]) < 1e-6


def test_its_report_and_variables(path):
    bundle = open_bundle(path)
    report = read_report(bundle)
    assert (report.outputs[0].relative_error, report.layers[0].stored_bytes) == (0.25, 768)
    matrix, shift = (load_value(spec, bundle.member(spec.member)) for spec in bundle.manifest.variables)
    np.testing.assert_array_equal(lowbit.group_dequantize(**matrix.tensors), values("int4"))
    np.testing.assert_array_equal(shift.tensors["x"], SHIFT)
