import numpy as np
import pytest

from compiler.correlated import correlated, error_on, smooth_images, weights_of
from lowbit.compiler.quantization import statistics
from lowbit.compiler.quantization.gptq import compensate, factorize
from lowbit.formats.int4 import Int4
from support.models import build, error, linear, normal, parse, two_layers

each_precision = pytest.mark.parametrize("precision", ["int4", "fp8"])


def gain(folder, model, precision, seen, fresh):
    """How many times smaller calibration makes the error on other inputs."""
    plain = build(folder, model, precision)
    calibrated = build(folder, model, precision, calibration={"x": seen})
    assert calibrated.formats == plain.formats
    return error_on(plain, x=fresh) / error_on(calibrated, x=fresh)


@each_precision
@pytest.mark.parametrize(
    ("node", "w_shape"),
    [
        ("y = MatMul(x, W)", (64, 40)),
        ("y = Gemm<transB=1, alpha=0.5>(x, W)", (40, 64)),
        ("t = Transpose(x)  r = Neg(t)  y = Gemm<transA=1>(r, W)", (64, 40)),
        ("t = Transpose(x)  r = Neg(t)  p = MatMul(W, r)  y = Transpose(p)", (40, 64)),
        ("p = Gemm<transA=1, transB=1>(W, x)  y = Transpose(p)", (64, 40)),
    ],
)
def test_a_product_beats_rounding(tmp_path, precision, node, w_shape):
    model = parse(f"g (float[n, 64] x) => (float[n, 40] y) {{ {node} }}", W=normal(*w_shape))
    assert gain(tmp_path, model, precision, correlated(128), correlated(200, seed=1)) > 2


@each_precision
@pytest.mark.parametrize(
    ("w_shape", "attributes"),
    [
        ((32, 64, 3, 3), "pads=[1, 0, 1, 2]"),
        ((32, 64, 1, 1), "strides=[2, 2]"),
        ((32, 64, 3, 2), "strides=[2, 1], dilations=[1, 3]"),
        ((32, 64, 2, 3), 'strides=[2, 2], auto_pad="SAME_LOWER"'),
        ((32, 32, 3, 3), "group=2"),
        ((32, 64, 3), "pads=[1, 1]"),
    ],
)
def test_a_convolution_beats_rounding(tmp_path, precision, w_shape, attributes):
    sizes = [9, 8][: len(w_shape) - 2]
    model = parse(
        f"g (float[n, 64, {str(sizes)[1:]} x) => (float[] y) {{ y = Conv<{attributes}>(x, W) }}",
        W=normal(*w_shape),
    )
    seen, fresh = smooth_images(48, 64, *sizes), smooth_images(16, 64, *sizes, seed=1)
    assert gain(tmp_path, model, precision, seen, fresh) > 2


@each_precision
def test_a_depth_that_no_block_divides(tmp_path, precision):
    seen, fresh = correlated(128, 101), correlated(100, 101, seed=1)
    assert gain(tmp_path, linear(normal(101, 45)), precision, seen, fresh) > 2


@each_precision
def test_few_uncorrelated_samples_do_little_harm(tmp_path, precision):
    assert gain(tmp_path, linear(), precision, normal(8, 64), normal(500, 64)) > 0.85


def test_a_layer_deeper_than_a_span(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "WIDEST_SPAN", 40)
    assert gain(tmp_path, linear(), "int4", correlated(128), correlated(100, seed=1)) > 1.5


def test_working_through_the_layers_in_rounds_gives_the_same_bundle(tmp_path, monkeypatch):
    at_once = build(tmp_path, two_layers(), "int4", calibration={"x": correlated(64)})
    monkeypatch.setattr(statistics, "MEMORY_BYTES", 1)
    in_rounds = build(tmp_path, two_layers(), "int4", calibration={"x": correlated(64)})
    assert in_rounds.path.read_bytes() == at_once.path.read_bytes()


def test_it_is_the_published_algorithm():
    """Against GPTQ's first form, which updates the inverse Hessian after each weight."""
    gathered, w = statistics.Statistics((), 96, with_hessians=False), normal(24, 96)
    rows = correlated(400, 96)
    gathered.spans, gathered.hessians, gathered.rows = [slice(0, 96)], [rows.T @ rows], len(rows)
    (factor,), grid = factorize(gathered), Int4(32).grid(w)
    damped = np.empty((96, 96))
    damped[np.ix_(factor.order, factor.order)] = factor.feedback.T * factor.costs @ factor.feedback
    apart = ~np.eye(96, dtype=bool)
    np.testing.assert_allclose(damped[apart], gathered.hessians[0][apart], atol=0.01)

    inverse, left, codes = np.linalg.inv(damped), w.astype(np.float64), np.empty(w.shape)
    for k in factor.order:
        scale, bias = (each[:, k // 32, 0].astype(np.float64) for each in (grid.scale, grid.bias))
        codes[:, k] = np.rint((left[:, k] - bias) / scale).clip(0, 15)
        left -= np.outer(left[:, k] - (codes[:, k] * scale + bias), inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert np.mean(compensate(w, Int4(32), grid, [factor]).codes == codes) > 0.99


@each_precision
def test_inputs_that_were_always_zero_keep_their_weights(tmp_path, precision):
    seen = correlated(64)
    seen[:, 10:30] = 0
    compiled = build(tmp_path, linear(), precision, calibration={"x": seen}, exact=True)
    assert error(weights_of(compiled)[10:30], normal(64, 32)[10:30]) < {"int4": 0.15, "fp8": 0.04}[precision]


@each_precision
def test_zero_and_constant_columns_stay_so(tmp_path, precision):
    w = normal(64, 32)
    w[:, 0], w[:, 1] = 0, 0.5
    compiled = build(tmp_path, linear(w), precision, calibration={"x": correlated(64)}, exact=True)
    np.testing.assert_array_equal(weights_of(compiled)[:, :2], w[:, :2])


def test_a_layer_that_saw_only_zeros_is_rounded_and_named(tmp_path):
    model = parse(
        "g (float[n, 64] x) => (float[n, 32] y) { r = Relu(x)  y = MatMul(r, W) }", W=normal(64, 32)
    )
    compiled = build(tmp_path, model, "int4", calibration={"x": -np.abs(normal(16, 64))})
    assert "'W', could not be calibrated" in compiled.check(x=normal(50, 64)).notes


def test_tiny_weights_that_meet_huge_inputs_get_the_wider_fp8_range(tmp_path):
    sizes = np.where(np.arange(64) < 8, 1e6, 1).astype(np.float32)
    model, seen = linear(normal(64, 32) / sizes[:, None]), {"x": normal(256, 64) * sizes}
    chosen = build(tmp_path, model, "fp8", calibration=seen)
    forced = build(tmp_path, model, "fp8", calibration=seen, fp8_format="e4m3fnuz", max_error=10)
    assert (chosen.formats, forced.formats) == (["e5m2fnuz"], ["e4m3fnuz"])
    fresh = normal(100, 64) * sizes
    assert error_on(chosen, x=fresh) < 0.08 < error_on(forced, x=fresh)


@pytest.mark.parametrize("calibration", [None, {"x": np.arange(100)}])
def test_a_table_tied_to_the_output_layer_stays_int8(tmp_path, calibration):
    model = parse(
        """g (int64[n] x) => (float[n, 100] y) {
            e = Gather(table, x)  h = MatMul(e, W)  y = Gemm<transB=1>(h, table)
        }""",
        table=normal(100, 64),
        W=normal(64, 64),
    )
    compiled = build(tmp_path, model, "int4", calibration=calibration).check(x=np.arange(100))
    assert compiled.formats == ["int8", "int4"]
    assert "also the output layer" in compiled.layers["table"].reason


def test_huge_channels_before_a_tied_output_layer_do_not_ruin_its_lookups(tmp_path):
    model = parse(
        """g (int64[n] ids, float[n, 64] x) => (float[n, 64] e, float[n, 100] y) {
            e = Gather(table, ids)  y = Gemm<transB=1>(x, table)
        }""",
        table=normal(100, 64),
    )
    x = normal(800, 64) / 4 + normal(800, 1)
    x[:, 0] *= 300
    feeds = {"ids": np.arange(800) % 100, "x": x}
    looked_up = build(tmp_path, model, "fp8", calibration=feeds).run(**feeds)["e"]
    rounded = build(tmp_path, model, "fp8").run(**feeds)["e"]
    expected = normal(100, 64)[feeds["ids"]]
    assert error(looked_up, expected) <= 2.5 * error(rounded, expected)
