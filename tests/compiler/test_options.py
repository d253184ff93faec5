import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from threadpoolctl import threadpool_limits

import lowbit
from support.models import COMPRESSED, FORMATS, build, error, linear, normal, parse, stock, two_layers

W, X, EYE = normal(256, 32), normal(5, 64), np.eye(256, dtype=np.float32)


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1), (None, 0.51), ("fp8", 0.26), ("int4", 0.145)])
def test_precision_and_the_report(tmp_path, precision, share):
    compiled = build(tmp_path, linear(W), precision, exact=True)
    report, layer = compiled.report, compiled.layers["W"]
    assert layer.format == FORMATS[precision or "fp16"]
    assert layer.stored_bytes <= share * W.nbytes
    assert layer.relative_error == pytest.approx(error(compiled.run(x=EYE)["y"], W), rel=1e-3)
    assert report.outputs[0].relative_error == pytest.approx(layer.relative_error, rel=0.3, abs=1e-6)
    assert (report.measured_on, report.bundle_bytes) == ("made-up", compiled.path.stat().st_size)


@pytest.mark.parametrize("name", ["e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2"])
def test_fp8_format(tmp_path, name):
    dtype = getattr(ml_dtypes, f"float8_{name}")
    scales = 2 ** np.floor(np.log2(float(ml_dtypes.finfo(dtype).max) / np.abs(W).max(axis=0)))
    compiled = build(tmp_path, linear(W), "fp8", fp8_format=name, exact=True)
    assert compiled.formats == [name]
    np.testing.assert_array_equal(compiled.run(x=EYE)["y"], np.float32((W * scales).astype(dtype)) / scales)


@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
def test_group_size(tmp_path, size):
    compiled = build(tmp_path, linear(W), "int4", group_size=size, exact=True, calibration="none")
    assert compiled.layers["W"].stored_bytes == W.size // 2 + W.size // size * 4
    groups = W.T.reshape(32, -1, size)
    decoded = compiled.run(x=EYE)["y"].T.reshape(groups.shape)
    assert max(len(set(group)) for group in decoded.reshape(-1, size)) <= 16
    assert (np.abs(decoded - groups) <= np.ptp(groups, axis=2, keepdims=True) / 15).all()


@pytest.mark.parametrize("precision", ["fp8", "int4"])
def test_exact_is_float_arithmetic_on_the_decoded_weights(tmp_path, precision):
    compiled, x = build(tmp_path, linear(W), precision, exact=True), normal(7, 256)
    assert error(compiled.run(x=x)["y"], np.float64(x) @ compiled.run(x=EYE)["y"]) < 1e-6


def fp8(x):
    return np.float64(x.clip(-240, 240).astype(ml_dtypes.float8_e4m3fnuz))


def test_activations_round_both_operands_and_saturate(tmp_path):
    model = parse("g (float[n, 64] x, float[64, 3] z) => (float[n, 3] y) { y = MatMul(x, z) }")
    x, z = X * 200, normal(64, 3)
    assert error(build(tmp_path, model, activations="fp8").run(x=x, z=z)["y"], fp8(x) @ fp8(z)) < 1e-6


def test_activations_meet_compressed_weights(tmp_path):
    w = np.float32(fp8(normal(64, 32)))
    for exact, tolerance in ((True, 1e-6), (False, 1e-3)):  # The integer path rounds the smallest values.
        compiled = build(tmp_path, linear(w), "fp8", activations="fp8", exact=exact)
        assert error(compiled.run(x=X)["y"], fp8(X) @ w) < tolerance
    build(tmp_path, linear(w), "fp8", activations="fp8", keep="W").check(1e-6, x=X)


@pytest.mark.parametrize(
    ("keep", "formats"),
    [("W1", ["fp32", "int4"]), ("sec*", ["int4", "fp32"]), (["first", "W[2]"], ["fp32", "fp32"])],
)
def test_keep(tmp_path, keep, formats):
    compiled = build(tmp_path, two_layers(), "int4", keep=keep).check(x=X)
    assert compiled.formats == formats
    assert all("--keep" in layer.reason for layer in compiled.report.layers if layer.format == "fp32")


@pytest.mark.parametrize(
    ("keep", "formats"), [("first", ["fp32", "int4"]), ("last", ["int4", "fp32"]), ("B", ["int4", "fp32"])]
)
def test_keep_survives_passes_that_merge_nodes(tmp_path, keep, formats):
    model = parse(
        """g (float[n, 64] x, float[n, 64, 3, 3] image) => (float[n, 32] y, float[n, 32, 3, 3] z) {
            [first] h = MatMul(x, A)  y = Add(h, b)
            [last] c = Conv(image, B)  z = BatchNormalization(c, b, b, b, variance)
        }""",
        A=normal(64, 32),
        B=normal(32, 64, 1, 1),
        b=normal(32),
        variance=np.ones(32, np.float32),
    )
    assert build(tmp_path, model, "int4", keep=keep).formats == formats


@pytest.mark.parametrize("precision", ["fp32", *COMPRESSED])
def test_variable(tmp_path, precision):
    compiled = build(tmp_path, two_layers(), precision, variable=["W2=remote", "b"]).check(x=X)
    assert {v.name: (v.format, v.shape, v.placement) for v in compiled.manifest.variables} == {
        "W2": (FORMATS[precision].replace("fp32", "float32"), (128, 32), "remote"),
        "b": ("float32", (128,), "sharded"),
    }
    assert [spec.name for spec in compiled.manifest.inputs] == ["x"]


def test_a_variable_that_nothing_reads_after_the_passes(tmp_path):
    text = "g (float[n, 64] x) => (float[n, 64] y) { y = CastLike(x, v) }"
    build(tmp_path, parse(text, v=normal(3)), variable="v").check(0, x=X)


@pytest.mark.parametrize("given", ["x=5,64", ["x=5, -1"], {"x": (5, 64)}, {"x": np.array([5, 64])}])
def test_input_shape(tmp_path, given):
    compiled = build(tmp_path, linear(), input_shape=given).check(x=X)
    assert compiled.manifest.inputs[0].shape == (5, 64)
    with pytest.raises(ValueError, match=r"expects \[5, 64\]"):
        compiled.run(x=X[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "choose from int4, int8, fp8, fp16, fp32"),
        ({"fp8_format": "e3m4"}, "e4m3fnuz"),
        ({"group_size": 48}, "choose from 16, 32"),
        ({"activations": "int8"}, "choose from fp8"),
        ({"exact": "no"}, "exact is 'no'"),
        ({"keep": "nothing*"}, "matches no node or weight"),
        ({"keep": 3}, "a string or a list"),
        ({"variable": "W3"}, "no weight 'W3'.*W"),
        ({"variable": "W1=gpu"}, "choose from replicated"),
        ({"variable": {1: "remote"}}, "variable"),
        ({"input_shape": "z=1"}, r"inputs are \['x'\]"),
        ({"input_shape": "x=1,65"}, "the model has"),
        ({"input_shape": "x=1"}, "the model has"),
        ({"input_shape": "x=one,64"}, "NAME=1,3,224,224"),
        ({"input_shape": "1,64"}, "NAME=1,3,224,224"),
        ({"input_shape": "x=1000000000000,64"}, "too large"),
        ({"passes": "magic"}, "no pass 'magic'"),
        ({"passes": "gelu_pattern", "skip_pass": "gelu_pattern"}, "both"),
    ],
)
def test_a_bad_option_leaves_the_old_bundle(tmp_path, options, message):
    output = tmp_path / "old.lowbit"
    output.write_bytes(b"old")
    with pytest.raises(lowbit.LowbitError, match=message) as caught:
        lowbit.compile(two_layers(), output, **options)
    assert isinstance(caught.value, ValueError)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_source_is_not_changed(tmp_path):
    model = two_layers()
    build(tmp_path, model, "int4", variable="W1", input_shape="x=5,64")
    assert model == two_layers()
    assert stock(model, {"x": X[:1]})["y"].shape == (1, 32)


def test_the_same_input_gives_the_same_bytes_in_another_process(tmp_path):
    onnx.save(two_layers(), source := tmp_path / "model.onnx")
    here = build(tmp_path, source, "int4", variable=["b", "W2"])
    options = ["--precision=int4", "--variable=b", "--variable=W2", "-o", tmp_path / "there.lowbit"]
    subprocess.run([sys.executable, "-m", "lowbit", "compile", source, *options], check=True, timeout=120)
    assert (tmp_path / "there.lowbit").read_bytes() == here.path.read_bytes()


def test_the_bytes_do_not_depend_on_the_number_of_blas_threads(tmp_path):
    source, samples = linear(normal(600, 500)), {"x": normal(256, 40) @ normal(40, 600)}
    bundles = set()
    for threads in (1, 2, 3):
        with threadpool_limits(threads, "blas"):
            bundles.add(build(tmp_path, source, "int4", calibration=samples).path.read_bytes())
    assert len(bundles) == 1


def test_numpy_numbers_count_as_numbers(tmp_path):
    options = {"max_error": np.float32(0.5), "input_shape": {"x": (np.int64(-1), np.int32(64))}}
    compiled = build(tmp_path, two_layers(), calibration={"x": normal(32, 64)}, **options)
    assert compiled.report.max_error == 0.5
    assert lowbit.Runner(compiled.path, threads=np.int64(2)).run({"x": normal(3, 64)})["y"].shape == (3, 32)
