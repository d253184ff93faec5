import math
import subprocess
import sys

import numpy as np
import onnx
import pytest

from compiler.correlated import correlated, error_on, weights_of
from lowbit.compiler.samples.split import split_samples
from lowbit.compiler.verification.comparison import compare, worst_error
from support.models import build, error, linear, normal, parse, stock


def test_output_figures_are_those_of_the_held_back_samples(tmp_path):
    seen = normal(400, 64)
    compiled = build(tmp_path, linear(), "int4", calibration={"x": seen})
    held_back = np.stack([each["x"] for each in split_samples([{"x": x} for x in seen], False).checking])
    want, got = stock(linear(), {"x": held_back})["y"], compiled.run(x=held_back)["y"]
    cosines = (want * got).sum(axis=1) / np.linalg.norm(want, axis=1) / np.linalg.norm(got, axis=1)

    (output,) = compiled.report.outputs
    assert (compiled.report.measured_on, compiled.report.samples, output.name) == ("calibration", 100, "y")
    assert output.relative_error == pytest.approx(error(got, want), rel=1e-3)
    assert output.cosine == pytest.approx(cosines.mean(), abs=1e-5)
    assert output.largest_error == pytest.approx(np.abs(got - want).max(), rel=1e-3)
    assert output.agreement == np.mean(got.argmax(axis=1) == want.argmax(axis=1)) < 1


@pytest.mark.parametrize(("precision", "bits"), [("int4", 4.5), ("fp8", 8.5), ("fp16", 16.5)])
def test_layer_figures(tmp_path, precision, bits):
    compiled = build(tmp_path, linear(), precision, calibration={"x": correlated(256)}, exact=True)
    (layer,) = compiled.report.layers
    assert (layer.name, layer.operators, layer.shape, layer.reason) == ("W", ("MatMul",), (64, 32), None)
    assert (layer.source_bytes, layer.stored_bytes) == (64 * 32 * 4, 64 * 32 * bits / 8)
    assert layer.relative_error == pytest.approx(error(weights_of(compiled), normal(64, 32)), rel=1e-3)
    assert layer.output_error == pytest.approx(error_on(compiled, x=correlated(500, seed=1)), rel=0.2)


def test_a_tables_error_is_that_of_the_rows_in_use(tmp_path):
    table = normal(100, 64)
    table[:50] = np.rint(table[:50]).clip(0, 1) * 15
    model = parse("g (int64[n] x) => (float[n, 64] y) { y = Gather(table, x) }", table=table)
    (layer,) = build(tmp_path, model, "int4", calibration={"x": np.arange(-100, -50)}).report.layers
    assert layer.output_error == 0 < layer.relative_error


def test_the_command_says_what_its_figures_come_from(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=correlated(40))

    def printed(*options):
        command = [sys.executable, "-m", "lowbit", "compile", "model.onnx", "-o", "out.lowbit", *options]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    assert "SYNTHETIC inputs" in printed("--precision", "int4")
    calibrated = printed("--calibration", "data.npz", "--max-error", "0.02")
    assert "10 held-back calibration samples" in calibrated
    assert "SYNTHETIC" not in calibrated


def test_synthetic_inputs_are_marked(tmp_path):
    report = build(tmp_path, linear(), "int4").report
    assert (report.measured_on, report.max_error, report.layers[0].output_error) == ("made-up", None, None)


def test_a_ruined_output_brings_a_warning(tmp_path):
    model = parse(
        "g (float[n, 64] x) => (float[n, 32] y) { h = MatMul(x, W)  y = Sin(h) }", W=normal(64, 32) * 9
    )
    assert "far from the source" in build(tmp_path, model, "int4", calibration="none").notes


def compared(expected, actual, name="y"):
    return compare([{name: np.asarray(expected)}], [{name: np.asarray(actual)}])[0]


def test_masked_scores_do_not_drown_the_error():
    lowest = np.finfo(np.float32).min
    output = compared(np.float32([[3, 4, lowest, -np.inf]]), np.float32([[3, 5, lowest, -np.inf]]))
    assert (output.whole_error, output.largest_error) == (0.2, 1)
    assert output.relative_error == 1, "The gap between the two real scores has doubled."


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [([1.0, 2.0], [1.0, np.nan], "NaN"), ([1.0, 2.0], [1.0], "shape"), ([0.0], [1.0], "all zeros")],
)
def test_an_output_that_cannot_be_compared_meets_no_budget(expected, actual, problem):
    output = compared(expected, actual)
    assert problem in output.problem
    assert worst_error([output]) == math.inf


def test_agreement_is_given_where_it_applies():
    scores, others = np.array([[[1.0, 2.0], [2.0, 1.0]]]), np.array([[[1.0, 2.0], [1.0, 2.0]]])
    assert compared(scores, others, "logits").agreement == 0.5
    assert compared(scores, others, "hidden_state").agreement is None
    assert compared(scores[0], others[0], "sentence_embedding").agreement is None
    assert compared([1, 2, 3, 4], [1, 2, 3, 5]).agreement == 0.75


def test_a_variable_whose_error_cannot_be_measured_is_refused(tmp_path):
    w = normal(64, 32)
    w[3, 4] = np.nan
    with pytest.raises(ValueError, match="'W' has NaN or infinity"):
        build(tmp_path, linear(w), "fp16", variable="W")


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_figures_do_not_depend_on_an_outputs_size(size):
    output = compared(np.float32([[3, 4], [0, 0]]) * size, np.float32([[4, 3], [0, 0]]) * size)
    assert (output.whole_error, output.cosine) == pytest.approx((2**0.5 / 5, (24 / 25 + 1) / 2))
