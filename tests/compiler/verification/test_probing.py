"""Only a model that is shown to have independent rows may be batched."""

import numpy as np
import pytest

from support.models import build, normal, parse

CONSTANTS = {"W": normal(64, 32), "zero": np.int64(0), "first": [0], "big": np.float32(1e6)}


@pytest.mark.parametrize(
    ("body", "batchable"),
    [
        ("y = MatMul(x, W)", True),
        ("y = Softmax<axis = 1>(x)", True),
        ("y = ArgMax<axis = 1>(x)", True),
        ("y = Softmax<axis = 0>(x)", False),
        ("y = ReduceSum(x, first)", False),
        ("y = ReduceSum<keepdims = 0>(x)", False),
        ("y = CumSum(x, zero)", False),
        ("y = Transpose(x)", False),
        ("y = Shape(x)", False),
        ("y = Concat<axis = 0>(x, x)", False),
        ("t = Transpose(x) y = MatMul(x, t)", False),
        ("m = ReduceMax(x) y = Div(x, m)", False),
        ("m = ReduceMax(x) floor = Sub(m, big) y = Max(x, floor)", False),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", False),
        ("s = Softmax<axis = 0>(x) b = Mul(x, big) y = Concat<axis = 1>(s, b)", False),
        ("a = Abs(x) b = Neg(a) c = Sqrt(b) y = Softmax<axis = 0>(c)", False),
    ],
)
def test_batchable(tmp_path, body, batchable):
    kind = "int64" if "ArgMax" in body or "Shape" in body else "float"
    model = parse(f"g (float[n, 64] x) => ({kind}[] y) {{ {body} }}", **CONSTANTS)
    assert build(tmp_path, model).manifest.batchable == batchable


@pytest.mark.parametrize(
    "text",
    [
        "g (float[1, 64] x) => (float[1, 64] y) { y = Relu(x) }",
        "g (float[n, 64] x, float k) => (float[n, 64] y) { y = Mul(x, k) }",
        "g (float[n, 64] x) => (float[n, 64] y, float[64, 32] z) { y = Relu(x) z = Identity(W) }",
        "g (int64[n, 4] x) => (int64[n, 4] y) { m = ReduceMax(x) y = Sub(x, m) }",
    ],
)
def test_not_batchable(tmp_path, text):
    assert not build(tmp_path, parse(text, **CONSTANTS)).manifest.batchable


def test_synthetic_indices_fit_their_table(tmp_path):
    model = parse("g (int64[n, m] ids) => (float[n, m, 64] y) { y = Gather(E, ids) }", E=normal(50, 64))
    manifest = build(tmp_path, model).manifest
    assert manifest.batchable
    assert (manifest.samples["ids"].low, manifest.samples["ids"].high) == (0, 49)


def test_a_model_that_takes_no_synthetic_input_compiles_and_says_so(tmp_path):
    text = "g (float[n] x) => (float[1, 32] y) { r = Reshape(x, shape) y = MatMul(r, W) }"
    compiled = build(tmp_path, parse(text, shape=[1, 77], W=normal(77, 32))).check(x=normal(77))
    assert (compiled.report.measured_on, compiled.manifest.batchable) == ("nothing", False)
    assert "--input-shape" in compiled.notes
