"""Stock ONNX Runtime, without our kernels, gets from an export what Runner gets from an exact bundle."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowbit
from bundle.editing import read_members, rewrite
from lowbit.bundle.reader import open_bundle
from lowbit.compiler import export
from lowbit.compiler.export.operators import MEANINGS
from support.convolutional import ACTIVATIONS, CONSTANTS, mobile_net
from support.models import COMPRESSED, assert_same, branches, build, linear, normal, parse, stock, two_layers

X = normal(5, 64)
FP8 = ["e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2"]
each_precision = pytest.mark.parametrize("precision", COMPRESSED)


def exported(path):
    output = path.with_suffix(".onnx")
    export.export_bundle(open_bundle(path), output)
    onnx.checker.check_model(output, full_check=True)
    assert b"ai.lowbit" not in output.read_bytes()
    return output


def check(compiled, *operators, tolerance=2e-6, **feeds):
    assert {f"ai.lowbit.{name}" for name in operators} <= set(compiled.operators)
    output = exported(compiled.path)
    for optimise in (False, True):
        assert_same(stock(output, feeds, optimise), compiled.run(**feeds), tolerance)
    return onnx.load(output)


def test_every_native_operator_has_a_meaning():
    sources = (Path(__file__).parents[3] / "service/lowbit/kernels/native").glob("ops/*.c")
    text = "".join(path.read_text() for path in sources)
    added_at_load = {"Pack", "Unpack"}  # No bundle holds them.
    assert set(re.findall(r'lb_operator \w+ = \{\s*"(\w+)"', text)) == set(MEANINGS) | added_at_load


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"precision": "fp32"}, 1.01),
        ({"precision": "fp16"}, 0.51),
        *(({"precision": "fp8", "fp8_format": name}, 0.27) for name in FP8),
        ({"precision": "int8"}, 0.275),
        *(({"precision": "int4", "group_size": size}, 0.14 + 1.1 / size) for size in (16, 64, 256)),
    ],
    ids=str,
)
def test_weights_stay_compressed_and_decode_to_the_same_bits(tmp_path, options, share):
    w = normal(501, 75) * np.logspace(-5, 2, 75, dtype=np.float32)
    model = check(build(tmp_path, linear(w), exact=True, **options), tolerance=0, x=np.eye(501, dtype="f4"))
    assert model.ByteSize() < share * w.nbytes
    assert (model.graph.input, model.graph.output) == (linear(w).graph.input, linear(w).graph.output)


@pytest.mark.parametrize("activation", ["Relu", "Gelu", 'Gelu<approximate = "tanh">'])
def test_a_product_with_its_bias_residual_and_activation(tmp_path, activation):
    text = f"""g (float[n, 64] x) => (float[n, 64] y) {{
        h = MatMul(x, W)  biased = Add(h, b)  sum = Add(biased, x)  y = {activation}(sum)
    }}"""
    compiled = build(tmp_path, parse(text, 20, W=normal(64, 64) / 8, b=normal(64)), "int4", exact=True)
    assert compiled.operators == ["ai.lowbit.MatMul"]
    check(compiled, x=X)


@each_precision
def test_convolutions(tmp_path, precision):
    model = parse(
        """g (float[n, 64, 9, 8] x) => (float[n, 24, 3, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, A, b)  sum = Add(a, x)  r = Relu(sum)
            c = Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(r, B)
            y = Conv<group = 2>(c, C)
        }""",
        A=normal(64, 64, 3, 3),
        b=normal(64),
        B=normal(32, 64, 3, 2),
        C=normal(24, 16, 3, 3),
    )
    check(build(tmp_path, model, precision, exact=True), "Conv", x=normal(2, 64, 9, 8))


@each_precision
def test_a_mobile_network(tmp_path, precision):
    compiled = build(tmp_path, mobile_net(), precision, exact=True)
    check(compiled, "Conv", "Pool", tolerance=5e-6, x=normal(2, 3, 21, 18))


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        *((body, 19) for body in ACTIVATIONS),
        ("y = Clip<min = -0.5, max = 2.0>(c)", 10),
        ("y = GlobalMaxPool(c)", 8),
        ("y = ReduceMean<axes = [2, 3], keepdims = 0>(c)", 8),
        ('y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(c)', 8),
        ("y = AveragePool<kernel_shape = [3, 3], pads = [1, 0, 2, 1], count_include_pad = 1>(c)", 8),
        ("y = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(c)", 10),
    ],
)
def test_fused_activations_and_pools_at_their_own_opsets(tmp_path, body, opset):
    y_shape = "n, 16" if "keepdims" in body else "n, 16, ?, ?"
    text = f"g (float[n, 16, 7, 6] x) => (float[{y_shape}] y) {{ c = Conv(x, W)  {body} }}"
    model = parse(text, opset, W=normal(16, 16, 1, 1) / 2, **CONSTANTS)
    compiled = build(tmp_path, model, exact=True, skip_pass="opset_upgrade")
    assert set(compiled.operators) <= {"Transpose", "Flatten", "ai.lowbit.Conv", "ai.lowbit.Pool"}
    check(compiled, x=normal(2, 16, 7, 6))


def test_a_weight_that_is_decoded_at_load(tmp_path):
    model = parse("g (float[n, 24, 9] x) => (float[n, 32, 7] y) { y = Conv(x, W) }", W=normal(32, 24, 3))
    check(build(tmp_path, model, "int8"), "Decode", x=normal(2, 24, 9))


@pytest.mark.parametrize("depth", [17, 64, 65, 128])
def test_int8_groups_of_any_depth(tmp_path, depth):
    compiled = build(tmp_path, linear(normal(depth, 32)), "int8", exact=True)
    assert compiled.formats == ["int8"]
    check(compiled, tolerance=0, x=np.eye(depth, dtype="f4"))


@each_precision
def test_a_tied_table_is_still_stored_once(tmp_path, precision):
    text = "g (int32[n] i) => (float[n, 960] y) { h = Gather(E, i) T = Transpose(E) y = MatMul(h, T) }"
    compiled = build(tmp_path, parse(text, E=normal(960, 64)), precision, exact=True)
    model = check(compiled, "Gather", "MatMul", i=np.array([0, 959, -1], np.int32))
    assert model.ByteSize() < 1.1 * compiled.layers["E"].stored_bytes


@pytest.mark.parametrize(
    ("guard", "masked"), [("p = Identity(s)", -1e30), ("nan = IsNaN(s) p = Where(nan, zero, s)", -np.inf)]
)
def test_attention(tmp_path, guard, masked):
    model = parse(
        f"""g (float[n, 2, 5, 8] q, float[n, 2, 7, 8] k, float[n, 2, 7, 4] v, float[n, 1, 5, 7] mask)
            => (float[n, 2, 5, 4] y) {{
            t = Transpose<perm = [0, 1, 3, 2]>(k)  raw = MatMul(q, t)  scaled = Div(raw, root)
            scores = Add(scaled, mask)  s = Softmax(scores)  {guard}  y = MatMul(p, v)
        }}""",
        root=np.float32(8**0.5),
        zero=np.float32(0),
    )
    mask = normal(3, 1, 5, 7)
    mask[0, 0, 1] = mask[1, 0, :, 4:] = masked
    feeds = {"q": normal(3, 2, 5, 8), "k": normal(3, 2, 7, 8), "v": normal(3, 2, 7, 4), "mask": mask}
    check(build(tmp_path, model), "Attention", **feeds)


@pytest.mark.parametrize("precision", ["fp8", "int8", "int4"])
@pytest.mark.parametrize(("opset", "skipped"), [(13, None), (13, "opset_upgrade"), (8, "opset_upgrade")])
def test_layer_norm_and_ragged_weights_at_old_opsets(tmp_path, precision, opset, skipped):
    model = parse(
        """g (float[n, 100] x, float[n, 64] z) => (float[n, 64] y) {
            h = MatMul(x, W)  t = Tanh(h)  sum = Add(t, z)
            mean = ReduceMean<axes = [1]>(sum)  d = Sub(sum, mean)  dd = Mul(d, d)
            variance = ReduceMean<axes = [1]>(dd)  safe = Add(variance, epsilon)  root = Sqrt(safe)
            unit = Div(d, root)  scaled = Mul(unit, gain)  y = Add(scaled, shift)
        }""",
        opset,
        W=normal(100, 64) / 10,
        epsilon=np.float32(0.1),
        gain=normal(64),
        shift=normal(64, seed=1),
    )
    compiled = build(tmp_path, model, precision, exact=True, skip_pass=skipped)
    check(compiled, "LayerNorm", "MatMul", x=normal(5, 100), z=X)


@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("typical_size", [None, 1e-3, 1e6])
def test_activations_round_to_the_same_values(tmp_path, name, typical_size):
    model = parse("g (float[n, 1] x) => (float[n, 1] y) { y = MatMul(x, one) }", one=np.ones((1, 1), "f4"))
    calibration = typical_size and {"x": normal(64, 1) * typical_size}
    compiled = build(tmp_path, model, activations="fp8", fp8_format=name, calibration=calibration)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([halves, np.nextafter(halves, 9), halves / 2**20, halves * 2**10, halves * 1e33])
    feeds, output = {"x": x[:, None]}, exported(compiled.path)
    assert "ai.lowbit.RoundFp8" in compiled.operators
    for optimise in (False, True):
        np.testing.assert_array_equal(stock(output, feeds, optimise)["y"], compiled.run(**feeds)["y"])


def test_fp8_activations_at_an_old_opset_are_refused(tmp_path):
    compiled = build(tmp_path, linear(), activations="fp8", skip_pass="opset_upgrade")
    with pytest.raises(lowbit.LowbitError, match="opset, 18, has no fp8"):
        exported(compiled.path)
    assert list(tmp_path.iterdir()) == [compiled.path]


@each_precision
def test_a_fast_bundle_exports_as_an_exact_one(tmp_path, precision):
    text = "g (float[n, 64] x) => (float[n, 32] y) { a = MatMul(x, A) b = MatMul(x, B) y = Mul(a, b) }"
    model = parse(text, A=normal(64, 32), B=normal(64, 32, seed=1))
    fast, exact = (build(tmp_path, model, precision, exact=exact) for exact in (False, True))
    assert "ai.lowbit.RoundRows" in fast.operators
    assert_same(stock(exported(fast.path), {"x": X}), exact.run(x=X), 2e-6)


@pytest.mark.parametrize("precision", ["fp32", *COMPRESSED])
def test_variables_become_constants(tmp_path, precision):
    model = check(build(tmp_path, two_layers(), precision, variable=["W1", "b"], exact=True), x=X)
    assert [value.name for value in model.graph.input] == ["x"]


def test_weights_in_branches(tmp_path):
    compiled = build(tmp_path, branches(), "int4", exact=True)
    for choice in (True, False):
        check(compiled, x=X, c=np.array(choice))


def test_a_float16_source(tmp_path):
    text = "g (float16[n, 64] x) => (float16[n, 32] y) { y = MatMul(x, W) }"
    compiled = build(tmp_path, parse(text, W=np.float16(normal(64, 32))), "fp8", exact=True)
    check(compiled, "MatMul", tolerance=1e-4, x=np.float16(X))


def test_weights_too_large_for_protobuf_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_LARGEST_FILE_BYTES", 10_000)
    check(build(tmp_path, two_layers(), "fp8", exact=True, keep="W2"), x=X)
    assert (tmp_path / "0.onnx").stat().st_size < 10_000 < (tmp_path / "0.onnx.data").stat().st_size


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda node: setattr(node, "op_type", "Later"), "upgrade lowbit"),
        (lambda node: node.ClearField("attribute"), "damaged graph"),
        (lambda node: node.input.reverse(), "damaged graph"),
    ],
)
def test_a_graph_that_cannot_be_read(tmp_path, damage, message):
    good = build(tmp_path, linear()).path
    model = onnx.load_from_string(read_members(good)["graph.onnx"])
    damage(model.graph.node[0])
    with pytest.raises(lowbit.LowbitError, match=message):
        exported(rewrite(good, tmp_path / "bad.lowbit", members={"graph.onnx": model.SerializeToString()}))
