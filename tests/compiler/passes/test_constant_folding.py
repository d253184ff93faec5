import numpy as np
import pytest

from support.models import build, normal, parse

CONSTANTS = {
    **{name: [value] for name, value in {"i0": 0, "i1": 1, "back": -1, "less": -10, "end": 2**62}.items()},
    **{"before": [-(2**62)], "s0": np.int64(0), "s1": np.int64(1), "half": np.float32(0.5)},
}


def folded(tmp_path, body):
    model = parse(f"g (float[n, t, 4] x) => (float[] y) {{ {body} }}", **CONSTANTS)
    compiled = build(tmp_path, model, "fp32").check(x=normal(2, 4, 4)).check(x=normal(5, 23, 4))
    assert "skipped" not in compiled.notes
    return compiled.operators


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        (
            "n = Shape<start = 1, end = 2>(x) d = Add(n, less) a = Abs(d) f = Cast<to = 1>(a) y = Mul(x, f)",
            "Abs",
        ),
        ("r = Slice(x, back, before, i1, back)  y = Relu(r)", "Slice"),
        (
            "a = Bernoulli(half) b = Bernoulli(half) c = Sub(a, b) d = Floor(c) e = Sub(c, d) y = Add(x, e)",
            "Bernoulli",
        ),
    ],
)
def test_a_step_that_only_looks_idle_is_kept(tmp_path, body, kept):
    assert folded(tmp_path, body).count(kept) == body.count(kept)


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x)  e = Expand(x, s)  r = Reshape(e, s)  a = Slice(r, i0, end, i1)",
        "e = Slice(x, i0, i0, back)  a = Concat<axis = 2>(e, x)",
        "q = SequenceConstruct(x, x)  a = SequenceAt(q, s1)",
        "s = Shape(x) n = Gather(s, s0) r = Range(s0, n, s1)"
        " c = Unsqueeze(r, i1) z = Neg(x) a = ScatterND(z, c, x)",
        """k = Shape<start = 2>(x)  c = Greater(k, i1)
        a = If<then_branch = t () => (float[] p) { p = Identity(x) },
               else_branch = e () => (float[] q) { q = Neg(x) }>(c)""",
    ],
)
def test_a_step_that_is_always_idle_is_removed(tmp_path, body):
    assert folded(tmp_path, f"{body}  y = Relu(a)") == ["Relu"]


def test_a_sequence_of_known_length_becomes_tensors(tmp_path):
    body = "q = SplitToSequence<axis = 2, keepdims = 0>(x)  y = ConcatFromSequence<axis = 1, new_axis = 1>(q)"
    assert set(folded(tmp_path, body)) == {"Split", "Squeeze", "Unsqueeze", "Concat"}


@pytest.mark.parametrize(
    "layer", ["ConvTranspose<group = 2>", 'Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>']
)
@pytest.mark.parametrize("training", [0, 1])
def test_batch_norm_is_merged_unless_it_is_training(tmp_path, layer, training):
    outputs = "y, mean, variance" if training else "y"
    model = parse(
        f"""g (float[n, 4, 6, 7] x) => (float[] y) {{
            c = {layer}(x, W)  {outputs} = BatchNormalization<training_mode = {training}>(c, a, b, m, v)
        }}""",
        W=normal(4, 4 if "SAME" in layer else 2, 3, 3),
        a=1 + normal(4) ** 2,
        b=normal(4),
        m=normal(4, seed=1),
        v=2 + normal(4) ** 2,
    )
    compiled = build(tmp_path, model, "fp32").check(x=normal(2, 4, 6, 7))
    assert ("BatchNormalization" in compiled.operators) == bool(training)
    assert "skipped" not in compiled.notes


def test_the_slices_of_a_packed_weight_are_compressed(tmp_path):
    model = parse(
        """g (float[n, 64] x) => (float[] y, float[] z) {
            T = Transpose(W)  A, B = Split<axis = 1>(T, sizes)  y = MatMul(x, A)  z = MatMul(x, B)
        }""",
        W=normal(96, 64),
        sizes=[64, 32],
    )
    assert build(tmp_path, model, "fp16").check(x=normal(2, 64)).formats == ["fp16", "fp16"]


def test_a_constant_is_not_stored_if_that_takes_more_room(tmp_path):
    text = "g (float[n, 256] x) => (float[] y) { grid = Mul(row, column)  y = MatMul(x, grid) }"
    model = parse(text, row=normal(256), column=normal(256, 1))
    assert build(tmp_path, model).check(x=normal(2, 256)).report.bundle_bytes < 32_000


@pytest.mark.parametrize("copy", ["", "back = Transpose(W)"])
def test_a_matrix_and_its_transpose_are_compressed(tmp_path, copy):
    w = normal(256, 256) / 16
    text = (
        f"g (float[n, 256] x) => (float[] y) {{ {copy}  a = MatMul(x, W)  b = Relu(a)  y = MatMul(b, back) }}"
    )
    model = parse(text, W=w, **{} if copy else {"back": w.T.copy()})
    compiled = build(tmp_path, model, "int8").check(x=normal(4, 256))
    assert set(compiled.formats) == {"int8"}
    assert compiled.report.bundle_bytes < 0.35 * compiled.report.source_bytes
