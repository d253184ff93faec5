"""Which products run on the integer tiles. Stock ONNX Runtime on the source is the judge."""

import numpy as np
import pytest

from support.models import build, error, linear, normal, parse, two_layers

X = normal(5, 64)


def asks_for_integers(compiled):
    products = (node for node in compiled.graph.node if node.op_type == "MatMul")
    return [any(each.name == "integers" and each.i for each in node.attribute) for node in products]


def halves(*shape):
    return np.float32(np.float16(normal(*shape)))


def test_fp16_takes_integers_when_the_outputs_stay_close(tmp_path):
    compiled = build(tmp_path, two_layers()).check(x=X)
    assert asks_for_integers(compiled) == [True, True]
    assert compiled.report.fp16_as_integers


@pytest.mark.parametrize("options", [{"exact": True}, {"variable": "W"}], ids=str)
def test_exact_and_variables_keep_floats(tmp_path, options):
    compiled = build(tmp_path, linear(halves(64, 32)), **options).check(1e-6, x=X)
    assert asks_for_integers(compiled) == [False]
    assert not compiled.report.fp16_as_integers


def test_a_variable_keeps_floats_beside_a_constant_on_integers(tmp_path):
    assert asks_for_integers(build(tmp_path, two_layers(), variable="W1").check(x=X)) == [False, True]


@pytest.mark.parametrize(("gain", "expected"), [(4, True), (64, False)])
def test_a_model_that_magnifies_the_error_keeps_floats(tmp_path, gain, expected):
    """The weights are exact in fp16, and the integers' error of about 3e-4 grows by the gain."""
    model = parse(
        "g (float[n, 64] x) => (float[] h, float[] y) { h = MatMul(x, W) s = Mul(h, k) y = Sin(s) }",
        W=halves(64, 32) / 8,
        k=np.float32(gain),
    )
    compiled = build(tmp_path, model, calibration={"x": normal(64, 64)})
    assert asks_for_integers(compiled) == [expected] == [compiled.report.fp16_as_integers]
    compiled.check(0.005 if expected else 1e-4, x=X)


def test_a_tighter_budget_keeps_floats(tmp_path):
    compiled = build(tmp_path, linear(halves(64, 32)), calibration={"x": normal(64, 64)}, max_error=1e-5)
    assert compiled.formats == ["fp16"]
    compiled.check(1e-6, x=X)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_report_describes_the_arithmetic_that_runs(tmp_path, precision):
    w, x = halves(64, 32), normal(256, 64)
    compiled = build(tmp_path, linear(w), precision, calibration={"x": normal(256, 64, seed=1)})
    measured = error(compiled.run(x=x)["y"], x @ w.astype(float))
    assert compiled.report.outputs[0].relative_error == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize(
    ("body", "x_shape", "w_shape"),
    [
        ("MatMul(x, W)", (2, 3, 131), (131, 47)),
        ("MatMul(x, W)", (67,), (67, 33)),
        ("MatMul(W, x)", (2, 67, 3), (33, 67)),
        ("Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>(x, W, b)", (515, 7), (33, 515)),
    ],
)
def test_int8_products_of_odd_shapes(tmp_path, body, x_shape, w_shape):
    model = parse(
        f"g (float{list(x_shape)} x) => (float[] y) {{ y = {body} }}", W=normal(*w_shape), b=normal(33)
    )
    assert build(tmp_path, model, "int8").check(x=normal(*x_shape)).formats == ["int8"]


@pytest.mark.parametrize("magnitude", [1e-12, 1e-7, 1e-6, 1e-5, 1e6, 1e7, 1e12])
def test_weights_that_int8_scales_cannot_reach_are_widened(tmp_path, magnitude):
    compiled = build(tmp_path, linear(normal(64, 32) * np.float32(magnitude)), "int8")
    compiled.check(0.025 if compiled.formats == ["int8"] else 1e-3, x=X)
    assert (compiled.formats == ["int8"]) == (1e-6 <= magnitude <= 1e6)
