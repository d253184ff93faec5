"""Attention and layer normalisation as exporters spell them, judged by stock ONNX Runtime on the source."""

import numpy as np
import pytest

from support.models import build, normal, parse

TOLERANCE = 1e-5
SCORES = {
    "divided": "raw = MatMul(qh, kt)  scaled = Div(raw, root)  s = Add(scaled, mask)",
    "scaled on both sides": "a = Mul(qh, part)  b = Mul(part, kt)  raw = MatMul(a, b)  s = Add(mask, raw)",
    "no mask": "raw = MatMul(qh, kt)  s = Mul(raw, part)",
}


def attention(scores, softmax="w = Softmax<axis = 3>(s)", opset=18):
    heads = "float[n, t, 3, 8]"
    return parse(
        f"""g ({heads} q, {heads} k, {heads} v, float[n, 1, 1, t] mask) => ({heads} y) {{
            qh = Transpose<perm = [0, 2, 1, 3]>(q)
            kt = Transpose<perm = [0, 2, 3, 1]>(k)
            vh = Transpose<perm = [0, 2, 1, 3]>(v)
            {scores}  {softmax}  o = MatMul(w, vh)
            y = Transpose<perm = [0, 2, 1, 3]>(o)
        }}""",
        opset=opset,
        root=np.float32(8**0.5),
        part=np.float32(8**-0.25),
        zero=np.float32(0),
    )


def attention_feeds(tokens=19):
    mask = np.zeros((2, 1, 1, tokens), np.float32)
    mask[1, ..., tokens // 2 + 1 :] = -np.inf
    return {name: normal(2, tokens, 3, 8, seed=ord(name)) for name in "qkv"} | {"mask": mask}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("scores", SCORES)
def test_attention_becomes_one_operator(tmp_path, scores, opset):
    compiled = build(tmp_path, attention(SCORES[scores], opset=opset), "fp16")
    assert set(compiled.operators) - {"Identity"} == {"ai.lowbit.Attention"}
    for tokens in (1, 19, 40):
        compiled.check(TOLERANCE, **attention_feeds(tokens))


def test_a_fully_masked_query_gives_zeros_where_the_model_asks_for_that(tmp_path):
    guarded = "p = Softmax(s)  bad = IsNaN(p)  w = Where(bad, zero, p)"
    feeds = attention_feeds()
    feeds["mask"][0] = -np.inf
    compiled = build(tmp_path, attention(SCORES["divided"], guarded), "fp16").check(TOLERANCE, **feeds)
    assert set(compiled.operators) - {"Identity"} == {"ai.lowbit.Attention"}
    assert not compiled.run(**feeds)["y"][0].any()


def test_softmax_over_the_queries_is_not_attention(tmp_path):
    model = attention(SCORES["no mask"], "w = Softmax<axis = 2>(s)")
    assert "ai.lowbit.Attention" not in build(tmp_path, model).check(TOLERANCE, **attention_feeds()).operators


def spelled_out(axis=-1):
    return f"""m = ReduceMean<axes = [{axis}]>(s)  d = Sub(s, m)  p = Pow(d, two)
        variance = ReduceMean<axes = [{axis}]>(p)  e = Add(variance, epsilon)  root = Sqrt(e)
        unit = Div(d, root)  scaled = Mul(unit, scale)  y = Add(scaled, bias)"""


def normalised(body):
    return parse(
        f"g (float[n, t, 40] x, float[1, t, 40] r) => (float[n, t, 40] y) {{ s = Add(x, r)  {body} }}",
        opset=17,
        scale=normal(40),
        bias=normal(40, seed=1),
        two=np.float32(2),
        epsilon=np.float32(1e-12),
    )


@pytest.mark.parametrize("body", [spelled_out(), "y = LayerNormalization<epsilon = 1e-12>(s, scale, bias)"])
def test_layer_normalisation_takes_in_the_addition_before_it(tmp_path, body):
    x, r = normal(2, 5, 40), normal(1, 5, 40)
    x[0, 0] = r[0, 0] = 0  # Only epsilon keeps this row finite.
    compiled = build(tmp_path, normalised(body)).check(TOLERANCE, x=x, r=r)
    assert compiled.operators == ["ai.lowbit.LayerNorm"]


def test_normalising_another_axis_is_left_alone(tmp_path):
    compiled = build(tmp_path, normalised(spelled_out(axis=1)))
    compiled.check(TOLERANCE, x=normal(2, 5, 40), r=normal(1, 5, 40))
    assert "ai.lowbit.LayerNorm" not in compiled.operators


def reshaped(first, second):
    return parse(
        f"""g (float[n, t, 24] x) => (float[a, b, 3, 8] y) {{
            i = Shape<start = {first}, end = {first + 1}>(x)
            j = Shape<start = {second}, end = {second + 1}>(x)
            target = Concat<axis = 0>(i, j, heads)  y = Reshape<allowzero = 1>(x, target)
        }}""",
        heads=np.array([3, 8]),
    )


def test_a_reshape_that_keeps_its_leading_axes_needs_no_arithmetic(tmp_path):
    compiled = build(tmp_path, reshaped(0, 1)).check(0, x=normal(2, 5, 24)).check(0, x=normal(0, 5, 24))
    assert compiled.operators == ["Reshape"]


def test_a_reshape_that_swaps_sizes_keeps_its_arithmetic(tmp_path):
    assert "Concat" in build(tmp_path, reshaped(1, 0)).check(0, x=normal(2, 5, 24)).operators
