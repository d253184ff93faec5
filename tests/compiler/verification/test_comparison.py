import math

import numpy as np
import pytest

from lowbit.compiler.verification.comparison import compare
from lowbit.compiler.verification.confidence import least_share, trials_needed
from lowbit.report.text import output_cells
from support.models import build, error, normal, parse


def compared(expected, actual, name="y", meaning=None):
    """Each row is a sample."""
    samples = ([{name: row[None]} for row in each] for each in (expected, actual))
    return compare(*samples, {name: meaning} if meaning else None)[0]


@pytest.mark.parametrize("axis", [1, 2])
def test_small_channels_are_not_hidden(axis):
    want = np.concatenate([300 + normal(20, 50, 4), np.abs(normal(20, 50, 1)) / 1e4], axis=2)
    got = want * np.float32([1.001] * 4 + [1.2])
    output = compared(np.moveaxis(want, 2, axis), np.moveaxis(got, 2, axis))
    assert (output.relative_error, output.whole_error) == pytest.approx((0.2, 0.001), rel=0.01)
    assert output.taken == f"in 1 small-valued channels of axis {axis}"


def test_rare_classes_and_idle_features_are_not_magnified():
    probabilities = np.float32([0.6, 0.4, 1e-5]) * (1 + normal(20, 3) / 100)
    assert compared(probabilities, probabilities * np.float32([1, 1, 2])).relative_error < 1e-3
    features = np.abs(normal(20, 8)) * np.float32([1] * 7 + [0])
    features[0, 7] = 1e-3
    assert compared(features, features * np.float32([1] * 7 + [2]), "features").relative_error < 1e-3


def test_logits_are_compared_without_their_offset():
    spread, noise = normal(30, 100), normal(30, 100, seed=1) / 10
    want, got = spread - 100, spread - 100 + noise
    centred = (each - each.mean(axis=1, keepdims=True) for each in (got, want))
    assert compared(want, got, "logits").relative_error == pytest.approx(error(*centred), rel=0.01)
    assert compared(want, got, "logits", "vector").relative_error == pytest.approx(error(got, want), rel=0.01)


def test_a_single_score_is_compared_by_rank():
    want = np.arange(10, dtype=np.float32)[:, None] + 50
    output = compared(want, want[[1, 0, 2, 3, 4, 5, 6, 7, 9, 8]])
    assert (output.cosine, output.compared) == (None, 10)
    assert output.agreement == pytest.approx(43 / 45)
    assert output.relative_error == pytest.approx(2 / np.linalg.norm(want - want.mean()))


@pytest.mark.parametrize(
    ("values", "why"),
    [(np.zeros((3, 0)), "empty"), (np.ones((3, 4)), "the same"), (np.ones((3, 1), int), "the same")],
)
def test_an_output_that_shows_nothing_is_not_measured(values, why):
    output = compared(values, values)
    assert (output.relative_error, output.cosine, output.agreement) == (None, None, None)
    assert output_cells(output)[1] == f"not measured: it was {why} for every input"


def test_a_threshold_that_nothing_passes_is_not_reported_as_exact(tmp_path):
    model = parse(
        """g (float[n, 64] x) => (float[k, 64] y) {
            a = MatMul(x, W)  top = ReduceMax<keepdims=0>(a, one)  keep = Greater(top, high)
            y = Compress<axis=0>(a, keep)
        }""",
        W=normal(64, 64),
        one=np.array([1]),
        high=np.float32(1e9),
    )
    (output,) = build(tmp_path, model, "int4").report.outputs
    assert (output.relative_error, output.not_measured) == (None, "it was empty for every input")


def test_agreement_comes_with_its_count_and_bound():
    want = normal(8, 5)
    assert output_cells(compared(want, want * 2))[4] == "100.0% of 8 (95% sure of at least 68.8%)"


@pytest.mark.parametrize(("successes", "trials"), [(8, 8), (95, 100), (1, 3), (700, 1000)])
def test_the_bound_leaves_one_chance_in_twenty(successes, trials):
    p = least_share(successes, trials)
    chance = sum(math.comb(trials, k) * p**k * (1 - p) ** (trials - k) for k in range(successes, trials + 1))
    assert chance == pytest.approx(0.05, abs=1e-6 if trials < 1000 else 0.005)


@pytest.mark.parametrize("share", [0.9, 0.99, 0.999])
def test_the_number_of_trials_needed_is_the_least(share):
    count = trials_needed(share)
    assert least_share(count, count) >= share > least_share(count - 1, count - 1)


def test_a_numbered_weight_goes_by_its_node(tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, W) }", W=normal(64, 32))
    (node,) = model.graph.node
    node.name = "/encoder/query/MatMul"
    node.input[1] = model.graph.initializer[0].name = "onnx::MatMul_812"
    (layer,) = build(tmp_path, model).report.layers
    assert (layer.name, layer.weight) == ("/encoder/query/MatMul", "onnx::MatMul_812")
