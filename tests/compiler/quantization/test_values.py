"""Values, names and types that converters are known to break."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import lowbit
from support.models import (
    COMPRESSED,
    FORMATS,
    TOLERANCES,
    build,
    error,
    linear,
    normal,
    parse,
    rename,
    stock,
    two_layers,
)

X = normal(5, 64)
each_precision = pytest.mark.parametrize("precision", COMPRESSED)


@each_precision
def test_masks_epsilons_and_scales_are_not_narrowed(tmp_path, precision):
    model = parse(
        """g (float[32, 32] x, float[1, 1, 10, 10] image)
            => (float[] masked, float[] normed, float[] resized) {
            scores = Add(x, mask)  masked = Softmax(scores)
            tiny = Mul(x, small)  normed = LayerNormalization<epsilon = 1e-12>(tiny, gain)
            resized = Resize<mode = "linear">(image, , scales)
        }""",
        mask=np.triu(np.full((32, 32), np.finfo(np.float32).min), 0),
        small=np.float32(1e-6),
        gain=normal(32),
        scales=np.array([1, 1, 1.7001, 2.3001], np.float32),
    )
    build(tmp_path, model, precision).check(1e-5, x=normal(32, 32), image=normal(1, 1, 10, 10))


@each_precision
@pytest.mark.parametrize("size", [1e-30, 1e-9, 30000, 1e6, 1e30])
def test_weights_of_any_size(tmp_path, precision, size):
    w = normal(64, 32)
    compiled = build(tmp_path, linear(w / np.abs(w).max() * np.float32(size)), precision).check(x=X)
    assert compiled.formats == [FORMATS[precision]] or "range" in compiled.layers["W"].reason


@pytest.mark.parametrize("outlier", [30000, 1e6])
def test_one_huge_weight_at_fp16_spares_the_others(tmp_path, outlier):
    w = normal(64, 32)
    w[3, 4] = outlier
    y = build(tmp_path, linear(w)).run(x=np.eye(64, dtype=np.float32))["y"]
    np.testing.assert_allclose(y, w, rtol=1e-3, atol=1e-6)


@each_precision
def test_a_weight_that_is_not_finite_is_left_alone(tmp_path, precision):
    table = normal(50, 64)
    table[1, 2], table[3, 4] = -np.inf, np.nan
    model = parse("g (int64[n] i) => (float[n, 64] y) { y = Gather(E, i) }", E=table)
    np.testing.assert_array_equal(build(tmp_path, model, precision).run(i=np.arange(50))["y"], table)


@each_precision
def test_a_table_of_masks_keeps_its_small_values(tmp_path, precision):
    table = np.triu(np.full((64, 64), np.finfo(np.float32).min), 1) + np.tril(normal(64, 64))
    model = parse("g (int64[n] i) => (float[n, 64] y) { m = Gather(E, i) y = Softmax(m) }", E=table)
    build(tmp_path, model, precision).check(1e-5, i=np.arange(64))


@each_precision
def test_one_huge_activation_channel(tmp_path, precision):
    w, x = normal(512, 64), normal(8, 512)
    w[7], x[:, 7] = 0, 60
    exact = build(tmp_path, linear(w), precision, exact=True).run(x=x)["y"]
    # As bytes, an eighth of the values get steps of 60 / 127, which is an error of 0.048.
    limit = 0.055 if precision in ("int4", "int8") else TOLERANCES[precision] / 2
    assert error(build(tmp_path, linear(w), precision).run(x=x)["y"], exact) < limit


@each_precision
def test_zero_rows_groups_and_columns(tmp_path, precision):
    w, x = normal(128, 32), normal(4, 128)
    w[:64], w[:, 5], x[1], x[2, 64:] = 0, 0, 0, 0
    y = build(tmp_path, linear(w), precision).check(x=x).run(x=x)["y"]
    assert not y[1:3].any()
    assert not y[:, 5].any()
    build(tmp_path, linear(w * 0), precision).check(0, x=x)


@pytest.mark.parametrize(
    "names",
    [
        {"x": "入力:0", "y": "a/b c", "W1": "../é:0", "W2": "weights.bin"},
        {"x": "first/MatMul", "y": "constant", "h": "replaced", "r": "second/MatMul", "b": "first/Decode"},
    ],
)
def test_odd_and_colliding_names(tmp_path, names):
    compiled = build(tmp_path, rename(two_layers(), names)).check(**{names["x"]: X})
    assert list(compiled.layers) == [names.get("W1", "W1"), names.get("W2", "W2")]
    assert not compiled.notes


@each_precision
def test_a_float16_source(tmp_path, precision):
    model = parse(
        "g (float16[n, 64] x) => (float16[n, 32] y) { h = MatMul(x, W) y = Add(h, b) }",
        W=normal(64, 32).astype(np.float16),
        b=normal(32).astype(np.float16),
    )
    compiled = build(tmp_path, model, precision).check(x=X.astype(np.float16))
    assert compiled.formats == [FORMATS[precision]]


def test_bfloat16_weights(tmp_path):
    text = "g (float[n, 64] x) => (float[n, 32] y) { F = Cast<to = 1>(W) y = MatMul(x, F) }"
    model = parse(text, W=normal(64, 32).astype(ml_dtypes.bfloat16))
    assert build(tmp_path, model, "fp8").check(x=X).formats == ["e4m3fnuz"]


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4, ml_dtypes.float8_e4m3fn])
def test_a_quantized_source_passes_through_and_does_not_grow(tmp_path, dtype):
    text = "g (float[n, 64] x) => (float[n, 64] y) { F = DequantizeLinear(W, s) y = MatMul(x, F) }"
    model = parse(text, 21, W=(normal(64, 64) * 2).clip(-7, 7).astype(dtype), s=np.float32(0.1))
    compiled = build(tmp_path, model)
    assert error(compiled.run(x=X)["y"], stock(model, {"x": X}, optimise=True)["y"]) < 1e-5
    assert compiled.layers["W"].format == np.dtype(dtype).name
    assert np.dtype(dtype).name in compiled.layers["W"].reason
    assert "Nothing was compressed" in compiled.notes


def test_a_float64_source_says_that_nothing_was_compressed(tmp_path):
    model = parse(
        "g (double[n, 64] x) => (double[n, 32] y) { y = MatMul(x, W) }", W=np.float64(normal(64, 32))
    )
    compiled = build(tmp_path, model, "int4").check(1e-12, x=np.float64(X))
    assert "Nothing was compressed" in compiled.notes
    assert "float64" in compiled.layers["W"].reason


def test_strings_and_classical_operators_pass_through(tmp_path):
    model = parse(
        """g (string[n] word) => (int64[n] number, string[n] same) {
            number = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "é"], values_int64s = [1, 2]>(word)
            same = Identity(word)
        }""",
        imports=', "ai.onnx.ml" : 2',
    )
    assert "no weights" in build(tmp_path, model).check(word=np.array(["é", "?", "a"], object)).notes


def test_sequences_inside_a_model_pass_through(tmp_path):
    text = "g (float[n, 64] x) => (float[n, 32] y) { s = SequenceConstruct(x, x) a = SequenceAt(s, one)"
    model = parse(text + " y = MatMul(a, W) }", W=normal(64, 32), one=1)
    assert build(tmp_path, model).check(x=X).formats == ["fp16"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "'y' is not a tensor"),
        ("g (float[n, 1] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap(x) }", "zipmap=False"),
        ("g (bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", "'x' is bfloat16"),
        ("g (map(int64, float) x) => (float[1, 2] y) { y = ai.onnx.ml.CastMap(x) }", "'x' is not a tensor"),
        ("g (float[2] x) => (float[2] y) { y = NoSuchOperator(x) }", "NoSuchOperator"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, missing) }", "missing"),
        ("g (float[2] x) => (float[2] y) { a = Relu(y) y = Add(x, a) }", "not valid"),
    ],
)
def test_refusals_give_the_reason(tmp_path, text, reason):
    with pytest.raises(lowbit.LowbitError, match=reason):
        build(tmp_path, parse(text, imports=', "ai.onnx.ml" : 2'))
    assert not list(tmp_path.iterdir())


def test_an_opset_too_old_to_run_is_refused(tmp_path):
    text = "g (float[n, 64] x) => (float[n, 32] y) { y = Gemm<broadcast = 1>(x, W, b) }"
    with pytest.raises(lowbit.LowbitError, match=r"implementation for Gemm\(6\)"):
        build(tmp_path, parse(text, 6, W=normal(64, 32), b=normal(32)))


def test_a_weight_with_too_few_bytes_is_refused(tmp_path):
    model = linear()
    model.graph.initializer[0].raw_data = bytes(100)
    with pytest.raises(lowbit.LowbitError, match="not valid ONNX"):
        build(tmp_path, model)


def test_a_sparse_weight_is_refused(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, S) }")
    parts = helper.make_tensor("S", TensorProto.FLOAT, [1], [1]), helper.make_tensor("", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    with pytest.raises(lowbit.LowbitError, match="store them dense"):
        build(tmp_path, model)
