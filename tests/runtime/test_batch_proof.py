"""The proof that rows are independent, judged by running stock ONNX Runtime."""

import numpy as np
import pytest

from lowbit.bundle.manifest import TensorSpec
from lowbit.runtime.analysis.facts import keeping
from lowbit.runtime.analysis.rules import RULES
from lowbit.runtime.batch_proof import reason_axis_mixes, reason_not_to_batch
from support.models import normal, parse, stock
from support.random_graphs import CONSTANTS, random_graph

INPUTS = [TensorSpec("x", "float32", ("n", "t", 4))]
ROW_NUMBERS = "s = Shape(x)  n = Gather(s, s0)  r = Range(s0, n, s1)"


def graph(body):
    return parse(f"g (float[n, t, 4] x) => (float[] y) {{ {body} }}", 17, **CONSTANTS)


def keeps_apart(model, axis):
    parts = [np.moveaxis(normal(rows, 5, 4, seed=rows) * rows**2, 0, axis) for rows in (2, 1, 3)]
    alone = [stock(model, {"x": x})["y"] for x in parts]
    joined = stock(model, {"x": np.concatenate(parts, axis)})["y"]
    return joined == pytest.approx(np.concatenate(alone, axis), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("axis", [0, 1])
def test_what_is_proven_of_generated_graphs_is_true(axis):
    models = [random_graph(seed, most_steps=3) for seed in range(200)]
    proven = [model for model in models if not reason_axis_mixes(model, {"x": axis}, {"y": axis})]
    assert 20 < len(proven) < 150
    assert all(keeps_apart(model, axis) for model in proven)


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x)  f = Flatten<axis = 2>(x)  m = Softmax(f)  y = Reshape(m, s)",
        "t = Transpose<perm = [1, 0, 2]>(x)  c = CumSum(t, s0)  y = Transpose<perm = [1, 0, 2]>(c)",
        "m = ReduceMax(x)  s = Shape(m)  k = Gather(s, s0)  f = Cast<to = 1>(k)  y = Mul(x, f)",
        f"{ROW_NUMBERS}  y = Gather(x, r)",
        f"{ROW_NUMBERS}  c = Unsqueeze(r, i1)  z = Mul(c, s2)  a = Gather<axis = 1>(x, i0)"
        "  b = Neg(a) j = Concat<axis = 1>(a, b)"
        "  k = Concat<axis = 0>(im1, i2, i2)  f = Reshape(j, k)  y = Gather(f, z)",
    ],
)
def test_rows_are_followed_through_reshapes_and_indices(body):
    assert reason_not_to_batch(graph(body), INPUTS) is None
    assert keeps_apart(graph(body), 0)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[peak] m = ReduceMax(x)  f = Sub(m, one)  y = Max(x, f)", "ReduceMax node 'peak' combines"),
        ("s = Shape(x)  n = Gather(s, s0)  f = Cast<to = 1>(n)  y = Div(x, f)", "the number of rows"),
        (
            f"{ROW_NUMBERS}  f = Cast<to = 1>(r)  a = Unsqueeze(f, i1)  b = Unsqueeze(a, i1)  y = Add(x, b)",
            "numbers",
        ),
        ("y = Slice(x, i0, i40, i0)", "Slice"),
        ("s = Shape(x)  t = Transpose<perm = [1, 0, 2]>(x)  y = Reshape(t, s)", "Reshape"),
        ("y = MeanVarianceNormalization<axes = [0]>(x)", "not known"),
        ("y = custom.Relu(x)", "not known"),
        ("r = RandomNormalLike(x)  y = Add(x, r)", "random"),
        ("y = Transpose<perm = [1, 0, 2]>(x)", "one row for each row"),
    ],
)
def test_a_failed_proof_names_its_cause(body, cause):
    assert cause in reason_not_to_batch(graph(body), INPUTS)


def test_a_caller_can_vouch_for_an_operator():
    model = graph("a = Softmax<axis = 1>(x)  y = Tanh(a)")
    vouched = {**RULES, ("", "Softmax"): lambda node: node.result(node.shape(), {0: keeping(3)})}
    assert "Softmax" in reason_axis_mixes(model, {"x": 1}, {"y": 1})
    assert reason_axis_mixes(model, {"x": 1}, {"y": 1}, vouched) is None
