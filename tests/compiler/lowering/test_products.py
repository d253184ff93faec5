"""What is fused into, and shared between, our products. Stock ONNX Runtime on the source is the judge."""

import numpy as np
import pytest

from support.models import COMPRESSED, build, normal, parse


def layer(body, outputs="float[n, 32] y", **weights):
    return parse(
        f"g (float[n, 64] x, float[n, 32] r) => ({outputs}) {{ h = MatMul(x, W) {body} }}",
        opset=20,
        W=normal(64, 32) / 8,
        **weights,
    )


@pytest.mark.parametrize("activation", ["Relu", "Gelu", 'Gelu<approximate = "tanh">'])
def test_bias_residual_and_activation_become_one_operator(tmp_path, activation):
    model = parse(
        f"""g (float[n, 64] x) => (float[n, 64] y) {{
            h = MatMul(x, W)  a = Add(b, h)  s = Add(a, x)  y = {activation}(s)
        }}""",
        opset=20,
        W=normal(64, 64) / 8,
        b=normal(64),
    )
    compiled = build(tmp_path, model, "fp16").check(x=normal(5, 64))
    assert compiled.operators == ["ai.lowbit.MatMul"]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Relu(h)", "float[n, 32] y, float[n, 32] h"),
        ("a = Relu(h)  y = Add(a, r)", "float[n, 32] y"),
        ("a = Relu(h)  y = Add(a, h)", "float[n, 32] y"),
        ("y = Add(h, h)", "float[n, 32] y"),
        ("y = Add(h, one)", "float[n, 32] y"),
        ("y = Add(h, deep)", "float[1, n, 32] y"),
    ],
)
def test_what_must_not_be_fused_keeps_its_answers(tmp_path, body, outputs):
    model = layer(body, outputs, one=normal(1), deep=normal(1, 1, 32))
    build(tmp_path, model, "fp16").check(x=normal(5, 64), r=normal(5, 32))


@pytest.mark.parametrize("precision", COMPRESSED)
def test_a_residual_block_stays_channels_last_inside(tmp_path, precision):
    model = parse(
        """g (float[n, 64, 9, 7] x) => (float[n, 64, 9, 7] y) {
            a = Conv(x, W0)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, W1, bias)
            d = Add(c, b)  y = Relu(d)
        }""",
        W0=normal(64, 64, 1, 1) / 8,
        W1=normal(64, 64, 3, 3) / 24,
        bias=normal(64),
    )
    compiled = build(tmp_path, model, precision).check(x=normal(2, 64, 9, 7))
    assert compiled.operators == ["Transpose", "ai.lowbit.Conv", "ai.lowbit.Conv", "Transpose"]


def projections(names):
    outputs = ", ".join(f"float[n, 48] {name}" for name in names)
    body = " ".join(f"{name} = MatMul(x, W{name})" for name in names)
    weights = {f"W{name}": normal(300, 48, seed=ord(name)) for name in names}
    return parse(f"g (float[n, 300] x) => ({outputs}) {{ {body} }}", **weights)


@pytest.mark.parametrize("precision", COMPRESSED)
def test_a_shared_input_is_rounded_once_and_no_bit_changes(tmp_path, precision):
    x = normal(7, 300)
    together = build(tmp_path, projections("qkv"), precision).check(x=x)
    assert together.operators == ["ai.lowbit.RoundRows", *["ai.lowbit.MatMul"] * 3]
    x[2, 5], x[4, 0] = np.nan, 1e9  # These rows leave the integer path.
    for name in "qkv":
        alone = build(tmp_path, projections(name), precision)
        assert alone.operators == ["ai.lowbit.MatMul"]
        np.testing.assert_array_equal(together.run(x=x)[name], alone.run(x=x)[name])
    assert together.run(x=x[:0])["q"].shape == (0, 48)


@pytest.mark.parametrize("precision", COMPRESSED)
def test_float_arithmetic_rounds_nothing(tmp_path, precision):
    assert build(tmp_path, projections("qk"), precision, exact=True).operators == ["ai.lowbit.MatMul"] * 2
