import json

import numpy as np
import onnx
import pytest

import lowbit
from support.models import error, linear, normal, parse, stock, two_layers

X = normal(100, 64)
EVAL = "eval m.lowbit --source model.onnx --data data.npz"


@pytest.fixture(autouse=True)
def bundle(cli):
    lowbit.compile("model.onnx", "m.lowbit", precision="int8")
    np.savez("data.npz", x=np.concatenate([X, X[:20]]))


def test_the_figures_are_those_of_every_distinct_sample(cli):
    result = json.loads(cli(f"{EVAL} --json").out)
    got, want = lowbit.Runner("m.lowbit").run({"x": X})["y"], stock(two_layers(), {"x": X})["y"]
    (output,) = result["outputs"]
    assert (result["samples"], result["passed"], output["compared"]) == (100, True, 100)
    assert output["relative_error"] == pytest.approx(error(got, want), rel=1e-3)
    assert output["agreement"] == np.mean(got.argmax(axis=1) == want.argmax(axis=1))


@pytest.mark.parametrize(
    ("met", "missed"),
    [("--max-error 0.05", "--max-error 0.005"), ("--min-cosine 0.99", "--min-cosine 0.99999")],
)
def test_the_status_says_whether_a_limit_holds(cli, met, missed):
    assert "NOT MET" not in cli(f"{EVAL} {met} --min-agreement 0.8").out
    result = cli(f"{EVAL} {missed}", succeeds=False)
    assert (result.status, result.err) == (1, "")
    assert "NOT MET" in result.out


def test_too_few_samples_are_refused(cli):
    assert "takes 299 samples" in cli(f"{EVAL} --min-agreement 0.99", succeeds=False).err


def test_another_model_is_noticed(cli):
    onnx.save(linear(), "model.onnx")
    assert "NOT MET" in cli(f"{EVAL} --min-agreement 0.9", succeeds=False).out
    onnx.save(parse("g (float[n, 64] z) => (float[n, 64] y) { y = Relu(z) }"), "model.onnx")
    assert "the bundle's own source" in cli(EVAL, succeeds=False).err


def test_random_draws_do_not_pass_for_error(cli):
    text = "g (float[n, 64] x) => (float[n, 64] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }"
    onnx.save(parse(text), "model.onnx")
    lowbit.compile("model.onnx", "m.lowbit")
    assert "draws random numbers" in cli(EVAL, succeeds=False).err
