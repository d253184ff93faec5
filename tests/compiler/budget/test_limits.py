import numpy as np
import pytest

import lowbit
from compiler.correlated import branches
from lowbit.compiler.budget.sensitivity import _locate
from support.models import build, error, linear, normal, parse, stock

FRESH = normal(4000, 64, seed=5)


def both(compiled, x=FRESH):
    return compiled.run(x=x)["y"], stock(compiled.source, {"x": x})["y"]


def test_agreement_holds_on_new_samples(tmp_path):
    compiled = build(tmp_path, branches(), calibration={"x": normal(300, 64)}, min_agreement=0.95)
    (output,), (got, want) = compiled.report.outputs, both(compiled)
    assert np.mean(got.argmax(axis=1) == want.argmax(axis=1)) >= 0.95
    assert output.agreement > output.least_agreement >= compiled.report.min_agreement == 0.95
    assert output.compared == compiled.report.samples == 225
    assert compiled.layers["W0"].reason == "it was widened to meet --min-agreement"
    assert compiled.layers["W4"].format == "int4"


def test_cosine_holds_on_new_samples(tmp_path):
    compiled = build(tmp_path, branches(), calibration={"x": normal(128, 64)}, min_cosine=0.9995)
    got, want = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in both(compiled))
    assert (got * want).sum(axis=1).mean() >= 0.9995
    assert {"int4", "int8"} <= set(compiled.formats)


def test_too_few_samples_are_refused_with_the_number_needed(tmp_path):
    with pytest.raises(lowbit.LowbitError, match=r"takes 299 samples .* at least 399 distinct"):
        build(tmp_path, linear(), calibration={"x": normal(398, 64)}, min_agreement=0.99)
    assert (
        build(tmp_path, linear(), calibration={"x": normal(399, 64)}, min_agreement=0.99).report.samples
        == 299
    )


FEATURES = "g (float[n, 64] x) => (float[n, 32] embedding) { embedding = MatMul(x, W) }"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (linear(), {"min_agreement": 99}, "between 0 and 1"),
        (linear(), {"min_cosine": 1}, "between 0 and 1"),
        (linear(), {"min_cosine": 0.9, "calibration": None}, "min_cosine needs calibration data"),
        (linear(), {"min_agreement": 0.9, "calibration": "none"}, "min_agreement needs calibration data"),
        (linear(), {"min_cosine": 0.9, "calibration": {"x": normal(9, 64)}}, "at least 32 distinct"),
        (
            parse(FEATURES, W=normal(64, 32)),
            {"min_agreement": 0.5},
            "classes or scores, and the model has none",
        ),
        (linear(normal(64, 1)), {"min_cosine": 0.9}, "vectors, and the model has none"),
    ],
)
def test_a_limit_that_cannot_be_shown_is_refused(tmp_path, model, options, message):
    with pytest.raises(lowbit.LowbitError, match=message):
        build(tmp_path, model, **{"calibration": {"x": normal(64, 64)}, **options})


def test_boxes_do_not_hide_scores(tmp_path):
    model = parse(
        """g (float[n, 64] x) => (float[n, 36] y) {
            shift = MatMul(x, B)  boxes = Add(shift, anchor)  logits = MatMul(x, S)  scores = Sigmoid(logits)
            y = Concat<axis=1>(boxes, scores)
        }""",
        B=normal(64, 4),
        S=normal(64, 32),
        anchor=np.float32([320, 320, 100, 100]),
    )
    got, want = both(build(tmp_path, model, calibration={"x": normal(200, 64)}, max_error=0.01))
    assert error(got[:, 4:], want[:, 4:]) <= 0.011


def test_a_budget_set_on_training_samples_holds_on_new_ones(tmp_path):
    """Like a trained classifier, this one saturates on the samples that it knows."""
    w, pool = normal(64, 16) / 8, normal(200, 16)
    model = parse("g (float[n, 64] x) => (float[n, 16] y) { h = MatMul(x, W)  y = Tanh(h) }", W=w)
    known = (2.5 * np.sign(pool)) @ np.linalg.pinv(w)
    compiled = build(tmp_path, model, calibration={"x": known}, max_error=0.006)
    unsure = (2.5 * np.sign(pool) * np.random.default_rng(0).uniform(0.3, 1, pool.shape)) @ np.linalg.pinv(w)
    assert error(*both(compiled, unsure.astype(np.float32))) <= 0.006
    assert "mixtures" in compiled.report.outputs[0].taken


def test_few_runs_still_find_the_layers_that_matter():
    harm = {f"layer{index}": 0.01 for index in range(60)} | {"layer3": 0.5, "layer41": 0.3}
    runs = []

    def measure(names):
        runs.append(names)
        return np.linalg.norm([harm[name] for name in names])

    assert _locate(list(harm), measure, 24) == pytest.approx(harm)
    assert len(runs) <= 24
