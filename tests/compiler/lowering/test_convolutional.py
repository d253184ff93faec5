"""Convolutional models stay channels-last on our kernels. Stock ONNX Runtime on the source is the judge."""

import numpy as np
import pytest

from support.convolutional import ACTIVATIONS, CONSTANTS, mobile_net
from support.models import COMPRESSED, TOLERANCES, build, normal, parse, stock

CONV, POOL = "ai.lowbit.Conv", "ai.lowbit.Pool"
X = normal(2, 16, 7, 6)


def after_conv(body, outputs="float[] y", inputs="", opset=19, **weights):
    """``c`` is a convolution of x that is exact in fp16."""
    text = f"g (float[n, 16, h, w] x {inputs}) => ({outputs}) {{ c = Conv(x, W) {body} }}"
    return parse(text, opset, W=np.float32(np.float16(normal(16, 16, 1, 1) / 2)), **weights)


@pytest.mark.parametrize("precision", COMPRESSED)
def test_a_mobile_network_changes_layout_only_at_its_input(tmp_path, precision):
    compiled, x = build(tmp_path, mobile_net(), precision), normal(3, 3, 21, 18)
    compiled.check(2 * TOLERANCES[precision], x=x)
    assert compiled.operators == [
        *("Transpose", CONV, POOL, CONV, CONV),
        *(POOL, CONV, CONV, "ai.lowbit.Mul"),  # Squeeze and excite.
        *(CONV, CONV, POOL, "Flatten", "ai.lowbit.MatMul"),
    ]
    assert not any("decoded" in (layer.reason or "") for layer in compiled.report.layers)
    whole = compiled.run(x=x)["y"]
    np.testing.assert_array_equal(compiled.run(x=x[1:2])["y"], whole[1:2])
    assert compiled.run(x=x[:0])["y"].shape == (0, 10)
    x[0, 2, 20, 0], x[2, 0, 0, 0] = np.nan, np.inf
    spoiled = compiled.run(x=x)["y"]
    assert not np.isfinite(spoiled[::2]).any()
    np.testing.assert_array_equal(spoiled[1], whole[1])


@pytest.mark.parametrize("body", ACTIVATIONS)
def test_an_activation_is_fused(tmp_path, body):
    compiled = build(tmp_path, after_conv(body, **CONSTANTS)).check(2e-6, x=X)
    assert compiled.operators == ["Transpose", CONV, "Transpose"]


@pytest.mark.parametrize(
    ("body", "more_outputs"),
    [
        ("s = Sigmoid(c)  y = Mul(c, s)", ", float[] s"),
        ("s = Sigmoid(c)  y = Mul(c, s)", ", float[] c"),
        ("s = Sigmoid(c)  y = Mul(x, s)", ""),
        ("s = Sigmoid(c)  y = Mul(s, s)", ""),
        ("s = Sigmoid(c)  y = Add(c, s)", ""),
        ("s = Sigmoid(c)  t = Mul(c, s)  y = Add(t, c)", ""),
        ("s = HardSigmoid(c)  t = Mul(c, s)  y = Add(t, s)", ""),
        ("s = Relu(c)  y = Sigmoid(s)", ""),
        ("s = HardSwish(c)  y = Add(s, x)", ""),
        ("y = Clip(c, low)", ""),
        ("y = Clip(c, , high)", ""),
        ("y = Clip(c, high, low)", ""),
        ("t = Transpose<perm = [1, 0, 3, 2]>(c)  s = Sigmoid(t)  y = Mul(s, t)", ""),
        ("t = Transpose<perm = [1, 0, 3, 2]>(c)  y = Relu(t)", ", float[] t"),
    ],
)
def test_what_is_nearly_an_activation_keeps_its_answers(tmp_path, body, more_outputs):
    build(tmp_path, after_conv(body, "float[] y" + more_outputs, **CONSTANTS)).check(2e-6, x=X)


@pytest.mark.parametrize(
    "body",
    [
        "y = Sub(channels, c)",
        "y = Mul(c, widths)",
        "y = Add(c, widths)",
        "y = Add(c, channels)",
        "y = Div(c, number)",
        "y = PRelu(c, channels)",
        "y = Max(c, x, widths)",
        "y = LeakyRelu<alpha = 0.3>(c)",
        "y = Mul(c, row)",
        "y = Add(c, five)",
        *(f"y = Concat<axis = {axis}>(c, x)" for axis in (0, 1, 2, -1, -3)),
        "y = Softmax<axis = 1>(c)",
        "s = Shape<start = 1>(c)  y = Cast<to = 1>(s)",
        "d = Cast<to = 11>(c)  m = MaxPool<kernel_shape = [2, 2]>(d)  y = Cast<to = 1>(m)",
        "m, i = MaxPool<kernel_shape = [2, 2]>(c)  y = Cast<to = 1>(i)",
    ],
)
def test_operators_between_convolutions_keep_their_axes(tmp_path, body):
    """The image is as wide as it has channels, so a wrong axis would still broadcast."""
    weights = {"channels": normal(16, 1, 1), "widths": normal(16), "number": np.float32(3)}
    model = after_conv(body, inputs=", float[16] row", five=normal(2, 1, 1, 1, 16), **weights)
    build(tmp_path, model, input_shape="x=2,16,16,16").check(2e-6, x=normal(2, 16, 16, 16), row=normal(16))


@pytest.mark.parametrize(
    ("pool", "is_native"),
    [
        ("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)", True),
        ("MaxPool<kernel_shape = [2, 3], strides = [2, 2]>(c)", True),
        ("MaxPool<kernel_shape = [3, 2], strides = [2, 3], ceil_mode = 1>(c)", True),
        ('MaxPool<kernel_shape = [2, 3], strides = [1, 2], auto_pad = "SAME_LOWER">(c)', True),
        ("AveragePool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(c)", True),
        ('AveragePool<kernel_shape = [4, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(c)', True),
        ('AveragePool<kernel_shape = [3, 3], strides = [3, 3], auto_pad = "VALID">(c)', True),
        ('AveragePool<kernel_shape = [2, 3], auto_pad = "SAME_UPPER", count_include_pad = 1>(c)', True),
        (
            "AveragePool<kernel_shape = [4, 4], strides = [3, 3], pads = [1, 0, 0, 2],"
            " count_include_pad = 1>(c)",
            True,
        ),
        ("GlobalAveragePool(c)", True),
        ("GlobalMaxPool(c)", True),
        ("ReduceMean(c, both)", True),
        ("ReduceMean<keepdims = 0>(c, both)", True),
        ("ReduceMean(c, others)", False),
        ("ReduceMean(c)", False),
        ("MaxPool<kernel_shape = [2, 2], dilations = [1, 3], pads = [1, 1, 1, 1]>(c)", False),
        (
            "AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(c)",
            False,
        ),
    ],
)
def test_pooling(tmp_path, pool, is_native):
    compiled = build(tmp_path, after_conv(f"y = {pool}", both=np.array([-1, 2]), others=np.array([1, 2])))
    assert (POOL in compiled.operators) == is_native
    for height, width in [(7, 6), (8, 9), (2, 2), (1, 3)]:  # The last two are smaller than most windows.
        x = normal(2, 16, height, width)
        np.testing.assert_allclose(compiled.run(x=x)["y"], stock(compiled.source, {"x": x})["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("w_shape", "attributes", "is_native"),
    [
        ((32, 1, 3, 3), "group = 32, strides = [2, 1], pads = [1, 0, 2, 1]", True),
        ((32, 1, 5, 3), "group = 32, dilations = [2, 3], pads = [4, 3, 4, 3]", True),
        ((32, 1, 4, 4), 'group = 32, strides = [2, 3], auto_pad = "SAME_LOWER"', True),
        ((64, 1, 3, 3), 'group = 32, strides = [2, 2], auto_pad = "SAME_UPPER"', True),
        ((36, 8, 3, 3), "group = 4, strides = [1, 2]", True),
        ((64, 32, 1, 1), "pads = [1, 0, 0, 2]", True),
        ((40, 32, 1, 5), "pads = [0, 2, 0, 2]", True),
        ((32, 1, 31), "group = 32, pads = [15, 15]", False),
        ((40, 32, 3), "strides = [2], dilations = [2]", False),
    ],
)
def test_int8_convolutions(tmp_path, w_shape, attributes, is_native):
    x = normal(2, 32, 9, 8) if is_native else normal(2, 32, 20)
    text = f"g (float[{'?, ' * (x.ndim - 1)}?] x) => (float[] y) {{ y = Conv<{attributes}>(x, W, b) }}"
    compiled = build(tmp_path, parse(text, W=normal(*w_shape), b=normal(w_shape[0])), "int8").check(x=x)
    assert compiled.formats == ["int8"] or "no smaller" in compiled.layers["W"].reason
    assert (CONV in compiled.operators) == is_native


@pytest.mark.parametrize("other", ["GlobalMaxPool(c)", "Conv(x, one)", "Conv(x, rows)", "Conv(z, W)"])
@pytest.mark.parametrize("order", ["c, d", "d, c"])
def test_images_broadcast_against_each_other_in_a_product(tmp_path, other, order):
    weights = {"one": normal(1, 16, 1, 1), "rows": normal(16, 16, 7, 1)}
    model = after_conv(f"d = {other}  y = Mul({order})", inputs=", float[1, 16, h, w] z", **weights)
    compiled = build(
        tmp_path, model, keep=[name for name in weights if name in other], input_shape="x=2,16,7,6"
    )
    assert "ai.lowbit.Mul" in compiled.check(2e-6, x=X, z=normal(1, 16, 7, 6)).operators


def test_a_kept_convolution_runs_on_our_kernels_with_its_exact_weights(tmp_path):
    model = after_conv("y = Conv<pads = [1, 1, 1, 1]>(c, kept)", kept=normal(20, 16, 3, 3))
    compiled = build(tmp_path, model, keep="kept").check(1e-6, x=X)
    assert compiled.operators == ["Transpose", CONV, CONV, "Transpose"]
    assert compiled.formats == ["fp16", "fp32"]


def test_an_image_from_outside_a_branch(tmp_path):
    body = """y = If<then_branch = a () => (float[] p) { p = MaxPool<kernel_shape = [2, 2]>(c) },
                     else_branch = b () => (float[] q) { s = Sigmoid(c)  q = Mul(c, s) }>(choice)"""
    compiled = build(tmp_path, after_conv(body, inputs=", bool choice"))
    for choice in (True, False):
        compiled.check(2e-6, x=X, choice=np.array(choice))
