import math

import numpy as np
import pytest

from lowbit.compiler import passes
from support.models import build, linear, normal, parse

X = np.linspace(-6, 6, 64, dtype=np.float32).reshape(1, 64)
NUMBERS = {
    "half": 0.5,
    "one": 1,
    "three": 3,
    "root2": math.sqrt(2),
    "inverse": math.sqrt(0.5),
    "k": math.sqrt(2 / math.pi),
    "c": 0.044715,
    "kc": math.sqrt(2 / math.pi) * 0.044715,
}
CURVES = {
    "divide": "a = Div(x, root2) t = Erf(a)",
    "multiply": "a = Mul(inverse, x) t = Erf(a)",
    "power": "p = Pow(x, three) q = Mul(p, c) s = Add(x, q) a = Mul(s, k) t = Tanh(a)",
    "cube": "xx = Mul(x, x) p = Mul(x, xx) q = Mul(c, p) s = Add(q, x) a = Mul(k, s) t = Tanh(a)",
    "factored": "p = Mul(x, c) q = Mul(p, x) s = Add(one, q) r = Mul(x, k) a = Mul(r, s) t = Tanh(a)",
    "folded": "p = Mul(x, x) q = Mul(p, kc) s = Add(q, k) a = Mul(x, s) t = Tanh(a)",
}
ENDINGS = {
    "half first": "u = Add(t, one) v = Mul(x, half) y = Mul(v, u)",
    "half last": "u = Add(one, t) v = Mul(x, u) y = Mul(v, half)",
    "probability": "u = Mul(t, half) v = Add(u, half) y = Mul(v, x)",
}


def spelled(body, opset=17, outputs="", **changes):
    numbers = {name: np.asarray(value, np.float32) for name, value in (NUMBERS | changes).items()}
    return parse(f"g (float[n, 64] x) => (float[] y {outputs}) {{ {body} }}", opset, **numbers)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("curve", CURVES)
def test_gelu_is_fused_in_its_own_form(tmp_path, curve, ending):
    compiled = build(tmp_path, spelled(f"{CURVES[curve]} {ENDINGS[ending]}"))
    assert compiled.operators == ["Gelu"]
    x = X.astype(np.float64)
    erf_form = x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
    tanh_form = x / 2 * (1 + np.tanh(NUMBERS["k"] * (x + 0.044715 * x**3)))
    assert np.abs(erf_form - tanh_form).max() > 4e-4
    expected = erf_form if "Erf" in CURVES[curve] else tanh_form
    np.testing.assert_allclose(compiled.run(x=X)["y"], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("curve", ["divide", "power"])
def test_gelu_keeps_its_form_inside_a_product(tmp_path, curve):
    body = f"x = MatMul(source, W) {CURVES[curve]} {ENDINGS['half last']}"
    model = spelled(body, W=np.eye(64))
    model.graph.input[0].name = "source"
    assert build(tmp_path, model, exact=True).check(2e-6, source=X).operators == ["ai.lowbit.MatMul"]


@pytest.mark.parametrize(
    ("curve", "changes"),
    [
        ("divide", {"root2": 1.4}),
        ("divide", {"half": 0.501}),
        ("power", {"c": 0.045}),
        ("power", {"three": 2}),
        ("divide", {"one": np.ones((2, 1))}),
    ],
)
def test_what_is_nearly_gelu_is_left(tmp_path, curve, changes):
    compiled = build(tmp_path, spelled(f"{CURVES[curve]} {ENDINGS['half last']}", **changes))
    assert "Gelu" not in compiled.check(1e-6, x=X).operators
    assert "skipped" not in compiled.notes


def test_gelu_whose_middle_is_an_output(tmp_path):
    model = spelled(f"{CURVES['divide']} {ENDINGS['half last']}", outputs=", float[] t")
    build(tmp_path, model).check(1e-6, x=X)


def test_a_skipped_pass_does_not_run(tmp_path):
    compiled = build(
        tmp_path, spelled(f"{CURVES['divide']} {ENDINGS['half last']}"), skip_pass="gelu_pattern"
    )
    assert "Erf" in compiled.operators
    assert compiled.report.passes == ("opset_upgrade", "constant_folding", "tie_weights")


@pytest.mark.parametrize("opset", [7, 11, 13, 17])
def test_opset_upgrade_keeps_the_old_meaning(tmp_path, opset):
    text = "g (float[n, 3, 64] x) => (float[n, 3, 32] y) { h = MatMul(x, W) y = Softmax<axis = 1>(h) }"
    compiled = build(tmp_path, parse(text, opset, W=normal(64, 32) / 8)).check(x=normal(2, 3, 64))
    assert "opset_upgrade" in compiled.report.passes
    assert compiled.formats == ["fp16"]


def test_an_opset_that_cannot_be_upgraded_is_kept(tmp_path):
    text = (
        "g (float[n, 64] x) => (float[n, 32] y) { h = MatMul(x, W) y = Affine<alpha = 2.0, beta = 1.0>(h) }"
    )
    compiled = build(tmp_path, parse(text, 8, W=normal(64, 32))).check(x=X)
    assert compiled.formats == ["fp16"]


def test_constant_folding_merges_batch_normalisation(tmp_path):
    model = parse(
        """g (float[n, 16, 6, 6] x) => (float[n, 16, 4, 4] y) {
            V = Mul(W, two)  c = Conv(x, V)  y = BatchNormalization(c, gain, shift, mean, variance)
        }""",
        W=normal(16, 16, 3, 3),
        two=np.float32(2),
        **{name: normal(16, seed=seed) for seed, name in enumerate(["gain", "shift", "mean"])},
        variance=1 + normal(16) ** 2,
    )
    compiled = build(tmp_path, model).check(x=normal(2, 16, 6, 6))
    assert compiled.operators == ["Transpose", "ai.lowbit.Conv", "Transpose"]


@pytest.mark.parametrize(
    ("step", "number", "stays"),
    [
        ("Add(a, k)", 1e-12, True),
        ("Sub(a, k)", 1e-9, True),
        ("Mul(k, a)", 1.000001, True),
        ("Div(a, k)", 0.999999, True),
        ("Sub(k, a)", 0, True),
        ("Div(k, a)", 1, True),
        ("Add(k, a)", 0, False),
        ("Sub(a, k)", 0, False),
        ("Mul(k, a)", 1, False),
        ("Div(a, k)", 1, False),
    ],
)
def test_constant_folding_drops_only_arithmetic_that_changes_nothing(tmp_path, step, number, stays):
    text = f"g (float[n, 64] x) => (float[n, 64] y) {{ a = Abs(x) b = {step} y = Neg(b) }}"
    compiled = build(tmp_path, parse(text, k=np.float32(number))).check(0, x=X * np.float32(1e-12))
    assert compiled.operators == ["Abs", *[step[:3]] * stays, "Neg"]
    assert "constant_folding" in compiled.report.passes


def indexed(table):
    return parse(
        """g (int64[n] ids, int64[n] mask, int64[n] count) => (float[n, 64] y, int64[n] z, int64[n] big) {
            rows = Gather(E, ids)  m = Cast<to = 1>(mask)  tall = Unsqueeze(m, axes)  y = Mul(rows, tall)
            found = Gather(T, ids)  z = Add(found, count)  big = Mul(ids, huge)
        }""",
        E=normal(50, 64),
        T=table,
        axes=[1],
        huge=2**40,
    )


@pytest.mark.parametrize(("step", "table_type"), [(3, 6), (2**33, 7)])
def test_int64_to_int32_narrows_only_what_cannot_overflow(tmp_path, step, table_type):
    compiled = build(tmp_path, indexed(np.arange(50) * step), "fp32", passes="int64_to_int32")
    assert [spec.dtype for spec in compiled.manifest.inputs] == ["int32", "int32", "int64"]
    assert {each.name: each.data_type for each in compiled.graph.initializer}["T"] == table_type
    ids, mask = np.array([49, -1, 2], np.int32), np.array([1, 0, 1], np.int32)
    answer = compiled.run(ids=ids, mask=mask, count=np.full(3, 2**50))
    np.testing.assert_array_equal(answer["y"], normal(50, 64)[ids] * mask[:, None])
    assert answer["z"].tolist() == [2**50 + row * step for row in (49, 49, 2)]
    assert answer["big"].tolist() == [49 * 2**40, -(2**40), 2 * 2**40]


def test_int64_to_int32_is_opt_in_and_spares_variables(tmp_path):
    assert {spec.dtype for spec in build(tmp_path, indexed(np.arange(50))).manifest.inputs} == {"int64"}
    text = "g (float[n, 4] x) => (float[n, 2] y) { y = Gather<axis = 1>(x, picks) }"
    compiled = build(tmp_path, parse(text, picks=[3, 0]), variable="picks", passes="int64_to_int32")
    compiled.check(0, x=normal(2, 4))


def test_a_random_model_keeps_its_passes_and_its_draws(tmp_path):
    model = parse("""g (float[n, 64] x) => (float[n, 64] y) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = RandomNormal<shape = [64]>()
        d = Sub(a, b)  y = Add(d, c)
    }""")
    compiled = build(tmp_path, model)
    assert "draws random numbers" in compiled.notes
    assert "skipped" not in compiled.notes
    assert sorted(compiled.operators) == sorted(node.op_type for node in model.graph.node)


def crash(model):
    model.graph[0].op_type = "HalfDone"
    raise KeyError("broken")


def negate(model):
    model.graph[-1].op_type = "Neg"


@pytest.mark.parametrize(("run", "cause"), [(crash, "broken"), (negate, "changed the model's answers")])
def test_a_pass_that_fails_is_dropped_with_a_note(tmp_path, monkeypatch, run, cause):
    monkeypatch.setattr(passes, "PASSES", (passes.Pass("faulty", run), *passes.PASSES))
    model = parse("g (float[n, 64] x) => (float[n, 32] y) { h = MatMul(x, W) y = Abs(h) }", W=normal(64, 32))
    compiled = build(tmp_path, model).check(x=X)
    assert "The pass faulty was skipped" in compiled.notes
    assert cause in compiled.notes
    assert compiled.report.passes == build(tmp_path, linear()).report.passes
    assert "constant_folding" in compiled.report.passes
