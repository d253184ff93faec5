"""int8 under calibration and error budgets, against the source model on stock ONNX Runtime."""

import numpy as np
import pytest

import lowbit
from compiler.correlated import correlated, error_on, smooth_images
from support.models import build, error, linear, normal, parse

CONVOLUTION = "g (float[n, 64, 9, 8] x) => (float[] y) { y = Conv(x, W) }"


@pytest.mark.parametrize("kind", ["product", "convolution"])
def test_calibration_lowers_the_error_of_the_weights(tmp_path, kind):
    if kind == "product":
        model, seen, fresh = linear(normal(101, 45)), correlated(128, 101), correlated(100, 101, seed=1)
    else:
        model = parse(CONVOLUTION, W=normal(32, 64, 3, 3))
        seen, fresh = smooth_images(48, 64, 9, 8), smooth_images(16, 64, 9, 8, seed=1)
    plain = build(tmp_path, model, "int8", exact=True)
    calibrated = build(tmp_path, model, "int8", exact=True, calibration={"x": seen})
    assert calibrated.formats == ["int8"]
    assert error_on(calibrated, x=fresh) < error_on(plain, x=fresh) / 2


def test_calibrated_codes_do_not_overflow_on_the_worst_inputs(tmp_path):
    """Weights of one size put every group at the limit on norms, and inputs of their signs reach it."""
    w = np.sign(normal(64, 32))
    compiled = build(tmp_path, linear(w), "int8", calibration={"x": correlated(128)})
    assert error(lowbit.Runner(compiled.path).run({"x": w.T.copy()})["y"], np.float64(w.T) @ w) < 0.1


@pytest.mark.parametrize(
    ("start", "budget", "format"),
    [(None, 0.2, "int4"), (None, 0.03, "int8"), ("int8", 0.2, "int8"), ("int8", 0.002, "fp16")],
)
def test_it_is_the_step_between_int4_and_fp16(tmp_path, start, budget, format):
    compiled = build(tmp_path, linear(), start, calibration={"x": normal(128, 64)}, max_error=budget)
    assert compiled.formats == [format]
    assert error_on(compiled, x=normal(1000, 64, seed=1)) <= budget
