import itertools

import numpy as np
import pytest

import lowbit
from compiler.correlated import branches, correlated, error_on
from lowbit.compiler.budget.frontier import frontier
from lowbit.compiler.samples.split import split_samples
from support.models import build, error, linear, normal, parse, stock

SEEN, FRESH = {"x": normal(128, 64)}, normal(1000, 64)
WIDTHS = ["int4", "int8", "fp16", "fp32"]


def test_budgets_hold_and_bundles_grow(tmp_path):
    sizes = []
    for budget in (0.2, 0.06, 0.01, 1e-3, 1e-4):
        compiled = build(tmp_path, branches(), calibration=SEEN, max_error=budget)
        assert compiled.report.max_error == budget
        assert compiled.report.outputs[0].relative_error <= budget
        assert error_on(compiled, x=FRESH) <= 1.2 * budget
        widths = [WIDTHS.index(compiled.layers[f"W{index}"].format) for index in range(5)]
        assert widths == sorted(widths, reverse=True), "The layers that matter most are widened first."
        for layer in compiled.report.layers:
            assert ("--max-error" in (layer.reason or "")) == (layer.format != "int4")
        sizes.append(compiled.path.stat().st_size)
    assert sizes == sorted(set(sizes))


def test_only_the_layer_that_matters_is_widened(tmp_path):
    compiled = build(tmp_path, branches((0.001, 1, 0.001)), calibration=SEEN, max_error=0.005)
    assert compiled.formats == ["int4", "fp16", "int4"]


def test_every_output_is_held_to_it(tmp_path):
    model = parse(
        "g (float[n, 64] x) => (float[n, 32] y, float[n, 32] z) { y = MatMul(x, W)  z = MatMul(x, tiny) }",
        W=normal(64, 32),
        tiny=normal(64, 32, seed=1) / 1000,
    )
    build(tmp_path, model, calibration=SEEN, max_error=0.01).check(0.01, x=FRESH)


def test_precision_is_the_starting_point(tmp_path):
    assert set(build(tmp_path, branches(), "fp8", calibration=SEEN, max_error=0.5).formats) == {"e4m3fnuz"}


def test_a_budget_of_zero_compresses_nothing(tmp_path):
    compiled = build(tmp_path, linear(), calibration=SEEN, max_error=0).check(1e-6, x=FRESH)
    assert compiled.formats == ["fp32"]
    assert "Nothing was compressed: no narrower format is accurate enough" in compiled.notes


@pytest.mark.parametrize("budget", [None, 0.02])
def test_keep(tmp_path, budget):
    compiled = build(tmp_path, branches(), "int4", calibration=SEEN, max_error=budget, keep=["W3", "bra*4"])
    for name in ("W3", "W4"):
        assert (compiled.layers[name].format, compiled.layers[name].reason) == ("fp32", "--keep names it")
    assert compiled.layers["W2"].format == "int4"


def test_it_is_measured_through_the_kernels(tmp_path):
    """One huge channel ruins int8 activations, which the weights' own error does not show."""
    w, seen, fresh = normal(64, 32), normal(64, 64), normal(200, 64)
    w[0], seen[:, 0], fresh[:, 0] = 0, 0, 0
    w = np.rint(w).clip(-2, 2)
    w[1], w[2] = -7, 8  # Now int4 holds every weight exactly.
    seen[:, 0] = fresh[:, 0] = 300
    options = {"calibration": {"x": seen}, "max_error": 0.02}
    exact, fast = (build(tmp_path, linear(w), exact=each, **options) for each in (True, False))
    assert exact.formats == ["int4"] != fast.formats
    assert max(error_on(exact, x=fresh), error_on(fast, x=fresh)) <= 0.02


def test_exact_is_float_arithmetic_on_calibrated_weights(tmp_path):
    compiled = build(tmp_path, linear(), "int4", calibration={"x": correlated(64)}, exact=True)
    decoded = compiled.run(x=np.eye(64, dtype=np.float32))["y"]
    assert max(len(np.unique(column)) for column in decoded.T) <= 16
    assert error(compiled.run(x=FRESH)["y"], stock(linear(decoded), {"x": FRESH})["y"]) < 1e-6


def test_few_samples_bring_a_warning(tmp_path):
    compiled = build(tmp_path, linear(), calibration={"x": normal(8, 64)}, max_error=0.05)
    assert "only 2 held-back samples" in compiled.notes


ARG_MAX = "g (float[n, 64] x) => (int64[n, 1] y) { h = MatMul(x, W)  y = ArgMax<axis=1>(h) }"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (linear(), {"calibration": None}, "needs calibration data"),
        (linear(), {"max_error": -1}, "pass a relative error"),
        (linear(), {"activations": "fp8"}, "even with no constant weight compressed.*drop --activations"),
        (linear(), {"variable": "W"}, "name the variables in --keep"),
        (parse(ARG_MAX, W=normal(64, 32)), {}, "applies to float outputs"),
    ],
)
def test_a_budget_that_cannot_be_met_says_why(tmp_path, model, options, message):
    with pytest.raises(lowbit.LowbitError, match=message):
        build(tmp_path, model, **{"calibration": SEEN, "max_error": 0.001, **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [2, 9, 100, 2000])
def test_no_held_back_sample_is_learned_from(count):
    samples = [{"x": np.array([index % count])} for index in range(2 * count)]
    split = split_samples(samples, has_budget=True)
    checking, learned = (
        {int(s["x"][0]) for s in part} for part in (split.checking, split.fitting + split.ranking)
    )
    assert checking
    assert learned == set(range(count)) - checking


@pytest.mark.parametrize("seed", range(3))
def test_the_frontier_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes, errors = np.sort(rng.integers(1, 1000, (5, 3))), np.sort(rng.lognormal(0, 3, (5, 3)))[:, ::-1]

    def totals(plans):
        return (table[np.arange(5), plans].sum(axis=1) for table in (sizes, errors))

    found_sizes, found_errors = totals(frontier(sizes.tolist(), errors.tolist()).picks)
    assert (np.diff(found_sizes) > 0).all()
    for size, squared_error in zip(*totals(list(itertools.product(range(3), repeat=5))), strict=True):
        assert found_errors[found_sizes <= size].min() <= squared_error * 1.02
