"""Wherever a weight sits and however it is read, it is compressed or left with a reason, and stays right."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import lowbit
from support.models import COMPRESSED, FORMATS, branches, build, linear, normal, parse

W, X = normal(64, 32), normal(5, 64)
SIGNATURE = "g (float[n, 64] x) => (float[n, 32] y)"
each_precision = pytest.mark.parametrize("precision", COMPRESSED)


def test_a_weight_that_an_ordinary_operator_also_reads_stays_exact(tmp_path):
    model = parse(
        "g (float[n, 64] x, float[1] k) => (float[n, 32] y, float[] z) { y = MatMul(x, W) z = Mul(W, k) }",
        W=W,
    )
    compiled = build(tmp_path, model, "int4").check(1e-6, x=X, k=normal(1))
    assert "also read by Mul" in compiled.layers["W"].reason


def test_a_weight_that_is_an_output_stays_exact(tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 32] y, float[64, 32] W) { y = MatMul(x, W) }", W=W)
    build(tmp_path, model, "int4").check(1e-6, x=X)


@each_precision
@pytest.mark.parametrize("head", ["T = Transpose(E) y = MatMul(h, T)", "y = MatMul(h, F)"])
def test_a_tied_table_is_stored_once(tmp_path, precision, head):
    table = normal(96, 64)
    model = parse(f"g (int64[n] i) => (float[n, 96] y) {{ h = Gather(E, i) {head} }}", E=table, F=table.T)
    compiled = build(tmp_path, model, precision).check(i=np.array([0, 95, -1, 7]))
    assert compiled.formats == [FORMATS["int8" if precision == "int4" else precision]]
    assert compiled.operators == ["ai.lowbit.Gather", "ai.lowbit.MatMul"]


def in_constant_node():
    model = parse(SIGNATURE + "{ y = MatMul(x, W) }")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["W"], value=numpy_helper.from_array(W)))
    return model


def in_function():
    model = parse(
        SIGNATURE + '{ y = own.Layer(x) } <domain: "own", opset_import: ["" : 18]> Layer (a) => (b) '
        "{ b = MatMul(a, W) }",
        imports=', "own" : 1',
    )
    model.functions[0].node.insert(0, in_constant_node().graph.node[0])
    return model


def in_ir_version_3():
    model = parse("g (float[n, 64] x, float[64, 32] W) => (float[n, 32] y) { y = MatMul(x, W) }", 8, W=W)
    model.ir_version = 3
    return model


HIDING_PLACES = {
    "constant": in_constant_node(),
    "function": in_function(),
    "ir3": in_ir_version_3(),
    "transpose": parse(SIGNATURE + "{ T = Transpose(W) y = MatMul(x, T) }", W=W.T),
    "identity": parse(SIGNATURE + "{ A = Identity(W) B = Identity(A) y = MatMul(x, B) }", W=W),
    "cast": parse(SIGNATURE + "{ A = Cast<to = 1>(W) y = MatMul(x, A) }", W=W.astype(np.float16)),
    "input": parse("g (float[n, 64] x, float[64, 32] W) => (float[n, 32] y) { y = MatMul(x, W) }", W=W),
}


@pytest.mark.parametrize("skipped", [None, "constant_folding"])
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_weight_is_found(tmp_path, place, skipped):
    compiled = build(tmp_path, HIDING_PLACES[place], "fp8", skip_pass=skipped).check(x=X)
    assert compiled.formats == ["e4m3fnuz"]
    assert [spec.name for spec in compiled.manifest.inputs] == ["x"]
    assert "ai.lowbit.MatMul" in compiled.operators


@each_precision
def test_weights_in_if_bodies(tmp_path, precision):
    compiled = build(tmp_path, branches(), precision)
    compiled.check(x=X, c=np.array(True)).check(x=X, c=np.array(False))
    assert compiled.formats == [FORMATS[precision]] * 2


@pytest.mark.parametrize("inside", [False, True])
def test_a_weight_in_a_loop_body(tmp_path, inside):
    model = parse(
        """g (float[n, 64] x) => (float[n, 64] y) {
            y = Loop<body = turn (int64 i, bool go, float[n, 64] a) => (bool more, float[n, 64] b) {
                more = Identity(go)  b = MatMul(a, W)
            }>(turns, yes, x)
        }""",
        W=normal(64, 64) / 8,
        turns=3,
        yes=True,
    )
    if inside:
        model.graph.node[0].attribute[0].g.initializer.append(model.graph.initializer.pop(0))
    assert build(tmp_path, model, "fp8").check(0.1, x=X).formats == ["e4m3fnuz"]


@pytest.mark.parametrize("weight_first", [False, True])
@pytest.mark.parametrize(
    ("trans_a", "trans_b", "alpha", "beta", "bias_shape"),
    [
        (0, 0, 1.0, 1.0, (48,)),
        (0, 1, 0.5, -2.0, (1, 48)),
        (1, 0, 1.0, 1.0, (32, 1)),
        (1, 1, -3.0, 0.25, (32, 48)),
        (0, 0, 2.0, 1.0, ()),
        (0, 1, 1.0, 0.0, (48,)),
    ],
)
def test_gemm(tmp_path, weight_first, trans_a, trans_b, alpha, beta, bias_shape):
    a, b = normal(64, 32) if trans_a else normal(32, 64), normal(48, 64) if trans_b else normal(64, 48)
    w, x, operands = (a, b, "W, x") if weight_first else (b, a, "x, W")
    model = parse(
        f"""g (float{list(x.shape)} x) => (float[32, 48] y) {{
            y = Gemm<transA = {trans_a}, transB = {trans_b}, alpha = {alpha}, beta = {beta}>({operands}, C)
        }}""",
        W=w,
        C=normal(*bias_shape) * np.float32(5),
    )
    assert build(tmp_path, model).check(x=x).layers["W"].format == "fp16"


@pytest.mark.parametrize(
    ("operands", "w_shape", "x_shape", "stored"),
    [
        ("W, x", (32, 64), (64, 5), "fp16"),
        ("W, x", (32, 64), (2, 3, 64, 5), "fp16"),
        ("W, x", (32, 64), (64,), "fp16"),
        ("x, W", (64, 32), (64,), "fp16"),
        ("x, W", (64, 32), (2, 3, 4, 64), "fp16"),
        ("x, W", (20000,), (3, 20000), "fp32"),
        ("x, W", (3, 64, 32), (3, 5, 64), "fp32"),
    ],
)
def test_matmul_ranks(tmp_path, operands, w_shape, x_shape, stored):
    text = f"g (float{list(x_shape)} x) => (float[] y) {{ y = MatMul({operands}) }}"
    layer = build(tmp_path, parse(text, W=normal(*w_shape))).check(x=normal(*x_shape)).layers["W"]
    assert layer.format == stored
    assert stored == "fp16" or f"{len(w_shape)}-D tensor" in layer.reason


@each_precision
@pytest.mark.parametrize("shape", [(67, 19), (129, 33), (3, 301), (300, 1), (1, 300)])
def test_ragged_sizes_and_zero_rows(tmp_path, precision, shape):
    compiled = build(tmp_path, linear(normal(*shape)), precision)
    compiled.check(x=normal(50, shape[0])).check(x=normal(0, shape[0]))
    layer = compiled.layers["W"]
    assert layer.format == FORMATS[precision] or layer.reason
    assert layer.stored_bytes <= layer.source_bytes


@pytest.mark.parametrize("shape", [(0, 300), (300, 0)])
def test_an_empty_weight(tmp_path, shape):
    build(tmp_path, linear(normal(*shape)), "int4").check(0, x=normal(2, shape[0]))


@each_precision
@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_gather_indices(tmp_path, precision, index_type):
    model = parse(f"g ({index_type}[n, m] i) => (float[n, m, 67] y) {{ y = Gather(E, i) }}", E=normal(50, 67))
    compiled = build(tmp_path, model, precision)
    compiled.check(i=np.array([[0, 49], [-1, -50]], index_type)).check(i=np.zeros((0, 3), index_type))
    for index in (50, -51):
        with pytest.raises(lowbit.LowbitError, match=f"index {index} is out of range"):
            compiled.run(i=np.array([[index]], index_type))


@pytest.mark.parametrize(
    ("w_shape", "attributes", "why_decoded"),
    [
        ((24, 16, 3, 3), "<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>", None),
        ((24, 17, 1, 1), "", None),
        ((24, 16, 2, 4), '<auto_pad = "SAME_UPPER">', None),
        ((24, 16, 2, 4), '<auto_pad = "SAME_LOWER">', None),
        ((24, 16, 3, 3), '<auto_pad = "VALID">', None),
        ((24, 16, 3, 3), '<auto_pad = "SAME_UPPER", strides = [2, 2]>', None),
        ((24, 16, 1, 1), '<auto_pad = "SAME_UPPER", strides = [2, 2]>', "padding"),
        ((24, 16, 3, 3), "<group = 2>", None),
        ((24, 3, 3, 3), "", None),
        ((24, 16, 3), "", "1-D"),
        ((24, 16, 2, 2, 2), "", "3-D"),
    ],
)
def test_conv(tmp_path, w_shape, attributes, why_decoded):
    x = normal(2, w_shape[1] * (2 if "group" in attributes else 1), *(9, 8, 5)[: len(w_shape) - 2])
    text = (
        f"g (float[{'?, ' * (x.ndim - 1)}?] x) => (float[] y) {{ c = Conv{attributes}(x, W, b) y = Relu(c) }}"
    )
    compiled = build(tmp_path, parse(text, W=normal(*w_shape), b=normal(24))).check(x=x)
    assert compiled.formats == ["fp16"]
    assert ("ai.lowbit.Conv" in compiled.operators) == (why_decoded is None)
    assert why_decoded is None or why_decoded in compiled.layers["W"].reason


@pytest.mark.parametrize(("condition", "output"), [("c", "h"), ("always", "picked")])
def test_a_branch_that_is_removed_no_longer_reads_its_weight(tmp_path, condition, output):
    model = parse(
        f"""g (float[n, 64] x, bool c) => (float[n, 32] y) {{
            h = MatMul(x, W)  r = Relu(x)
            picked = If<then_branch = a () => (float[n, 32] p) {{ p = Relu(h) }},
                        else_branch = b () => (float[n, 32] q) {{ q = MatMul(r, W) }}>({condition})
            y = Neg({output})
        }}""",
        W=normal(64, 32),
        always=True,
    )
    compiled = build(tmp_path, model, "fp16").check(x=normal(3, 64), c=np.array(True))
    assert compiled.operators == ["ai.lowbit.MatMul", "Neg"]
