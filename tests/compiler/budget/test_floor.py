import numpy as np
import pytest

from compiler.correlated import branches, correlated, error_on, weights_of
from lowbit.compiler.budget.floor import hold_floor
from lowbit.compiler.budget.judge import Judge
from lowbit.compiler.frontend.model import prepare
from lowbit.compiler.frontend.source import load_source
from lowbit.compiler.options import FLOORS, Options
from lowbit.compiler.quantization.plan import quantize
from lowbit.compiler.samples.padding import Padding
from lowbit.compiler.samples.trials import Trials, answer
from lowbit.formats.int4 import Int4
from support.models import build, error, linear, normal, parse, stock

FRESH = normal(500, 64, seed=7)


def fragile(gain, ending="y = Identity(sum)", output="float[n, 64] y", **constants):
    """Two harmless layers, and one whose error a sine magnifies."""
    return parse(
        f"""g (float[n, 64] x) => ({output}) {{
            a = MatMul(x, A)  [touchy] angle = MatMul(x, B)  b = Sin(angle)  c = MatMul(x, C)
            sum = Sum(a, b, c)  {ending}
        }}""",
        A=normal(64, 64, seed=1) / 16,
        B=normal(64, 64, seed=2) / 8 * gain,
        C=normal(64, 64, seed=3) / 16,
        **constants,
    )


@pytest.mark.parametrize(
    ("precision", "gain", "label"),
    [
        ("int4", 5, "int4+int8"),
        ("int8", 30, "int8+fp16"),
        ("fp8", 10, "fp8+fp16"),
        ("fp16", 200, "fp16+fp32"),
    ],
)
def test_only_the_layer_that_does_the_damage_is_widened(tmp_path, precision, gain, label):
    compiled = build(tmp_path, fragile(gain), precision)
    assert error_on(compiled, x=FRESH) <= FLOORS[precision] == compiled.report.floor
    assert [name for name, layer in compiled.layers.items() if "widened" in (layer.reason or "")] == ["B"]
    assert (compiled.report.precision, compiled.report.stored_as) == (precision, label)
    assert compiled.manifest.precision == label
    assert "1 of 3 layers were widened (stored with more bits) for the output 'y'" in compiled.notes
    plain = build(tmp_path, fragile(gain), precision, calibration="none")
    assert error_on(plain, x=FRESH) > FLOORS[precision]
    assert (plain.manifest.precision, plain.report.floor) == (precision, None)


def test_it_holds_on_the_users_samples_too(tmp_path):
    compiled = build(tmp_path, fragile(5), "int4", calibration={"x": normal(128, 64)})
    assert compiled.report.stored_as == "int4+int8"


def test_a_limit_takes_its_place(tmp_path):
    compiled = build(tmp_path, fragile(5), "int4", calibration={"x": normal(128, 64)}, max_error=0.9)
    assert (compiled.report.stored_as, compiled.report.floor) == ("int4", None)


def test_none_is_plain_rounding(tmp_path):
    compiled = build(tmp_path, linear(), "int4", calibration="none", exact=True)
    assert error(weights_of(compiled), Int4().quantize(normal(64, 32).T).values().T) < 1e-6
    assert not compiled.report.calibrated


def test_rounding_is_fitted_with_no_data(tmp_path):
    """The second layer sees only a few directions, whatever the input is."""
    model = parse(
        "g (float[n, 64] x) => (float[n, 32] y) { h = MatMul(x, narrow)  y = MatMul(h, W) }",
        narrow=correlated(64),
        W=normal(64, 32),
    )
    fitted, plain = (build(tmp_path, model, "int4", keep="narrow", calibration=x) for x in (None, "none"))
    assert (fitted.report.calibrated, fitted.report.stored_as) == (True, "int4")
    assert error_on(fitted, x=FRESH) < error_on(plain, x=FRESH) / 2
    assert fitted.report.outputs[0].relative_error == pytest.approx(error_on(fitted, x=FRESH), rel=0.3)


def test_rounding_that_is_good_enough_is_left_plain(tmp_path):
    assert not build(tmp_path, branches(), "int8").report.calibrated


def test_a_variable_keeps_its_format_and_costs_other_layers_nothing(tmp_path):
    assert build(tmp_path, fragile(5), "int4", variable="B").formats == ["int4"] * 3


def test_the_scores_behind_a_class_are_held_to_it(tmp_path):
    model = fragile(5, "y = ArgMax<axis=1>(sum)", "int64[n, 1] y")
    held, plain = (build(tmp_path, model, "int4", calibration=each) for each in (None, "none"))
    expected = stock(model, {"x": FRESH})["y"]
    assert held.formats == ["int4", "int8", "int4"]
    assert np.mean(held.run(x=FRESH)["y"] == expected) > 0.8 > np.mean(plain.run(x=FRESH)["y"] == expected)


def test_a_selection_that_flips_widens_nothing(tmp_path):
    ending = "high = Greater(sum, half)  places = NonZero(high)  y = Cast<to=1>(places)"
    model = fragile(0.5, ending, "float[2, k] y", half=np.float32(0.5))
    assert build(tmp_path, model, "int8").formats == ["int8"] * 3


def test_fourier_filters_before_a_logarithm_are_kept(tmp_path):
    angles = 2 * np.pi * np.outer(np.arange(1, 33), np.arange(128)) / 128
    cos, sin = (np.stack([np.cos(angles), np.sin(angles)]) * np.hanning(128)).astype(np.float32)[:, :, None]
    model = parse(
        """g (float[n, 1, 2048] x) => (float[n, 32, 31] y) {
            re = Conv<strides=[64]>(x, cos)  im = Conv<strides=[64]>(x, sin)
            re2 = Mul(re, re)  im2 = Mul(im, im)  power = Sum(re2, im2, tiny)  y = Log(power)
        }""",
        cos=cos,
        sin=sin,
        tiny=np.float32(1e-10),
    )
    tone = np.sin(0.11 * np.arange(2048, dtype=np.float32))[None, None]
    assert error_on(build(tmp_path, model), x=tone) < 0.005
    assert error_on(build(tmp_path, model, calibration="none"), x=tone) > 0.01


def test_a_sure_probability_does_not_hide_the_error_of_its_logits(tmp_path):
    model = fragile(5, "sure = Add(sum, bias)  y = Sigmoid(sure)", bias=np.float32(8))
    assert build(tmp_path, model, "int4").formats == ["int4", "int8", "int4"]


@pytest.mark.parametrize("name", ["input_lengths", "x_lens", "length"])
def test_it_holds_over_the_whole_of_a_sequence_whose_length_is_an_input(tmp_path, name):
    """The touchy layer acts from the third step on, so lengths of 0 or 1 would hide it."""
    model = parse(
        f"""g (float[n, t, 64] x, int64[n] {name}) => (float[n, t, 64] y) {{
            two = Constant<value_int=2>()  axes = Constant<value_ints=[1, 2]>()
            long = Greater({name}, two)  flag = Cast<to=1>(long)  gate = Unsqueeze(flag, axes)
            a = MatMul(x, A)  angle = MatMul(x, B)  b = Sin(angle)  late = Mul(b, gate)  y = Add(a, late)
        }}""",
        A=normal(64, 64, seed=1) / 16,
        B=normal(64, 64, seed=2),
    )
    feeds = {"x": FRESH.reshape(10, 50, 64), name: np.full(10, 50)}
    assert error_on(build(tmp_path, model, "int4"), **feeds) <= FLOORS["int4"]


def test_a_layer_that_only_sets_a_length_does_not_drag_the_others_wide():
    """D decides how many values the output has, but does nothing on the samples that rank the layers."""
    source = parse(
        """g (float[n, 64] x, float[n, 64] d) => (float[n, 64] y, int64[k] steps) {
            a = MatMul(x, A)  angle = MatMul(x, B)  b = Sin(angle)  y = Add(a, b)
            h = MatMul(d, D)  sizes = Abs(h)  total = ReduceSum<keepdims=0>(sizes)  end = Cast<to=7>(total)
            zero = Constant<value_int=0>()  one = Constant<value_int=1>()  steps = Range(zero, end, one)
        }""",
        A=normal(64, 64, seed=1) / 16,
        B=normal(64, 64, seed=2) / 2,
        D=normal(64, 64, seed=3) * 10,
    )
    model, options, quiet = prepare(load_source(source), {}, {}), Options(precision="int4"), lambda *_: None
    checking = answer(model.load(), [{"x": x, "d": x} for x in FRESH.reshape(10, 50, 64)], Padding())
    trials = Trials(checking, ranking=lambda: [{"x": FRESH, "d": 0 * FRESH}], synthetic="random values")
    judge = Judge(model, trials, options)
    best = hold_floor(judge, judge.measure(quantize(model, trials, options, {}, quiet)), 0.15, quiet)
    formats = {name: best.plan.weights[name].format for name in "ABD"}
    assert best.error <= 0.15
    assert (formats["A"].name, formats["B"].name, formats["D"]) == ("int4", "int8", None)
