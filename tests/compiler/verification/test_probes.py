"""Faults that show only at some sizes, or only after a runtime's rewrites, do not reach a bundle."""

import numpy as np
import pytest

from lowbit.compiler import lowering, passes
from lowbit.compiler.graph import operand, rewrite
from support.models import build, error, normal, parse


def truncating(length):
    text = "g (float[n, t] x) => (float[] y) { cut = Slice(x, first, most, axis)  y = Relu(cut) }"
    return parse(text, first=[0], most=[length], axis=[1])


def drop_slice(model):
    rewrite(model.graph[0], "Identity", operand(model.graph[0], 0))


def test_a_pass_that_is_wrong_only_for_long_inputs_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "PASSES", (passes.Pass("faulty", drop_slice),))
    compiled = build(tmp_path, truncating(512)).check(x=normal(1, 600))
    assert "faulty was skipped: it changed the model's answers for inputs x [1, 1031]" in compiled.notes


def test_a_fusion_that_is_wrong_only_for_long_inputs_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "_FUSIONS", (lambda builder: drop_slice(builder.model),))
    assert "without lowbit's fusions" in build(tmp_path, truncating(77)).check(x=normal(1, 100)).notes


@pytest.mark.parametrize(
    "draw",
    [
        "r = RandomNormalLike(h)",
        "r = RandomUniform<shape = [32]>()",
        "p = Sigmoid(h)  r = Bernoulli(p)",
        "m = Multinomial(h)  r = Cast<to = 1>(m)",
        "r = Dropout(h, half, yes)",
    ],
)
def test_a_random_model_is_measured_with_the_same_draws_but_still_draws(tmp_path, draw):
    text = f"g (float[n, 64] x) => (float[n, 32] y) {{ h = MatMul(x, W)  {draw}  y = Add(h, r) }}"
    compiled = build(tmp_path, parse(text, W=normal(64, 32) / 8, half=np.float32(0.5), yes=True), "fp32")
    assert compiled.report.outputs[0].relative_error < 1e-5
    assert "skipped" not in compiled.notes
    assert not compiled.manifest.batchable
    assert compiled.operators == [node.op_type for node in compiled.source.graph.node]


def test_a_faulty_pass_is_caught_in_a_random_model(tmp_path, monkeypatch):
    def negate(model):
        model.graph[-1].op_type = "Sub"

    monkeypatch.setattr(passes, "PASSES", (passes.Pass("faulty", negate),))
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    assert "faulty was skipped" in build(tmp_path, model).notes


@pytest.mark.parametrize(
    "product",
    [
        "d = DequantizeLinear(a, s, z)  w = DequantizeLinear(q, s)  y = MatMul(d, w)",
        "m = MatMulInteger(a, q, z)  f = Cast<to = 1>(m)  h = Mul(f, s)  y = Mul(h, s)",
    ],
)
@pytest.mark.parametrize("variable", [(), "q"])
def test_the_products_of_a_quantized_model_do_not_saturate(tmp_path, product, variable):
    q, x = np.random.default_rng(0).integers(-127, 127, (64, 64), np.int8), normal(32, 64)
    text = f"g (float[n, 64] x) => (float[n, 64] y) {{ a = QuantizeLinear(x, s, z)  {product} }}"
    compiled = build(
        tmp_path, parse(text, s=np.float32(2**-5), z=np.uint8(128), q=q), "fp32", variable=variable
    )
    expected = np.round(x * 32).clip(-128, 127).astype(np.float64) @ q / 1024
    assert error(compiled.run(x=x)["y"], expected) < 1e-5
    assert compiled.report.outputs[0].relative_error < 1e-5
