"""Sizes that a model states but that need not hold. Stock ONNX Runtime on the source is the judge."""

import numpy as np
import onnx
import pytest

from lowbit.bundle.reader import open_bundle
from lowbit.compiler.export import export_bundle
from support.models import build, normal, parse


@pytest.mark.parametrize("size", ["n", "unknown", "-1"])
@pytest.mark.parametrize("body", ["h = MatMul(x, W)  y = Add(h, z)", "s = Shape(x)  y = Expand(z, s)"])
def test_inputs_that_share_a_name_may_differ_and_broadcast(tmp_path, size, body):
    shape = f"float[{size}, 64]"
    model = parse(f"g ({shape} x, {shape} z) => ({shape} y) {{ {body} }}", W=normal(64, 64))
    if size == "unknown":  # Older parsers cannot read this name.
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "?"
    compiled = build(tmp_path, model, "fp16")
    compiled.check(x=normal(5, 64), z=normal(1, 64)).check(x=normal(1, 64), z=normal(5, 64))
    assert "constant_folding" in compiled.report.passes


def test_a_reshape_between_shapes_of_the_same_names_is_kept_and_so_are_the_names(tmp_path):
    model = parse(
        "g (float[n, n] x, float[n, n] z) => (float[n, n] y) { s = Shape(x)  r = Reshape(z, s)  y = Relu(r) }"
    )
    compiled = build(tmp_path, model).check(x=normal(4, 6), z=normal(6, 4))
    export_bundle(open_bundle(compiled.path), tmp_path / "exported.onnx")
    graph = onnx.load(tmp_path / "exported.onnx").graph
    assert (graph.input, graph.output) == (model.graph.input, model.graph.output)
    assert [spec.shape for spec in compiled.manifest.inputs] == [("n", "n")] * 2


def test_a_batch_axis_freed_by_editing_the_input_stays_free(tmp_path):
    model = parse(
        "g (float[1, 64] x) => (float[1, 4, 8] y) { h = MatMul(x, W)  f = Flatten(h)  y = Reshape(f, k) }",
        W=normal(64, 32),
        k=np.array([-1, 4, 8]),
    )
    model = onnx.shape_inference.infer_shapes(model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    build(tmp_path, model, "fp16").check(x=normal(5, 64))


def test_an_output_may_reuse_an_inputs_name_for_another_size(tmp_path):
    model = parse(
        """g (float[n, s] x) => (float[n, s] cut, float[n, s] y) {
            cut = Slice(x, start, end, axis)  size = Shape(cut)  y = ConstantOfShape(size)
            }""",
        start=np.array([0]),
        end=np.array([100]),
        axis=np.array([1]),
    )
    build(tmp_path, model).check(x=normal(2, 120))


def test_flatten_takes_an_empty_batch(tmp_path):
    model = parse("g (float[n, a, 8] x) => (float[n, b] y) { y = Flatten(x) }")
    build(tmp_path, model).check(x=normal(0, 3, 8))


def test_a_truncation_is_kept_although_its_result_bears_the_inputs_names(tmp_path):
    text = "g (float[n, t] x) => (float[] y) <float[n, t] cut> { cut = Slice(x, a, b, axis)  y = Relu(cut) }"
    compiled = build(tmp_path, parse(text, a=[0], b=[2000], axis=[1])).check(x=normal(1, 2100))
    assert "skipped" not in compiled.notes


def test_the_length_at_which_an_output_was_exported_is_not_believed(tmp_path):
    model = parse("""g (float[n, t, 4] x) => (float[n, 16, 4] h, float[n, t, 4] y) {
        h = Relu(x)  length = Shape<start = 1, end = 2>(h)  count = Cast<to = 1>(length)  y = Div(h, count)
    }""")
    compiled = build(tmp_path, model).check(x=normal(1, 128, 4))
    assert [spec.shape for spec in compiled.manifest.outputs] == [("n", None, 4), ("n", "t", 4)]
    assert "skipped" not in compiled.notes
