"""Each operator that changed its form since opset 7 keeps its meaning."""

import numpy as np
import pytest

from support.models import build, normal, parse

CONSTANTS = {
    "up": np.float32([1, 1, 1.7, 2.5]),
    "down": np.float32([1, 1, 0.7, 0.4]),
    "both": np.float32([1, 1, 0.7, 2.5]),
    "empty": np.float32([]),
    "places": np.zeros((1, 1, 1, 1), np.int64),
    "dot": np.ones((1, 1, 1, 1), np.float32),
    "three": np.float32([1, 2, 3]),
    "boxes": np.float32([[0.5, 1, 4, 5]]),
    "first": [0],
    "grid": normal(1, 3, 3, 2),
}


def compiled(tmp_path, opset, body):
    model = parse(f"g (float[1, 3, h, w] x) => (float[] y) {{ {body} }}", opset, **CONSTANTS)
    return build(tmp_path, model, "fp32").check(x=normal(1, 3, 30, 46)).check(x=normal(1, 3, 11, 6))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (
            7,
            "a = Upsample<scales = [1.0, 1.0, 1.7, 2.5]>(x)"
            "  y = BatchNormalization<spatial = 1>(a, three, three, three, three)",
        ),
        (9, 'a = Upsample<mode = "linear">(x, up)  b = Clip<max = 0.5>(a)  y = Dropout<ratio = 0.3>(b)'),
        (9, "a = Slice<starts = [1], ends = [-1], axes = [2]>(x)  y, i = TopK<k = 1>(a)"),
        (10, "a = Resize(x, up)  y = Resize(a, down)"),
        (10, 'a = Resize<mode = "linear">(x, both)  y = Scatter(a, places, dot)'),
        (
            10,
            "a = Pad<pads = [0, 0, 1, 2, 0, 0, 3, 4], value = 2.0>(x)"
            "  b = Hardmax<axis = 2>(a)  y = Add(a, b)",
        ),
        (10, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, first)"),
        (
            11,
            "a = Resize(x, empty, both)  b, c = Split<axis = 1, split = [1, 2]>(a)"
            "  y = Squeeze<axes = [1]>(b)",
        ),
        (
            12,
            "a = LogSoftmax(x)  b = ReduceSum<axes = [2]>(a)  c = ReduceL2<axes = [1]>(b)"
            "  y = Unsqueeze<axes = [0]>(c)",
        ),
        (16, "a, b, c = Split<axis = 1>(x)  y = GridSample(c, grid)"),
        (17, "a = ReduceMax<axes = [3]>(x)  y = DFT(a)"),
    ],
)
def test_an_upgrade_keeps_the_meaning(tmp_path, opset, body):
    assert "opset_upgrade" in compiled(tmp_path, opset, body).report.passes


@pytest.mark.parametrize(
    "body",
    [
        "y = Resize(x, both)",
        "s = Shape(x)  f = Cast<to = 1>(s)  m = Min(f, cap)  r = Div(m, f)  y = Resize(x, r)",
    ],
)
def test_a_resize_that_may_both_grow_and_shrink_keeps_its_opset(tmp_path, body):
    body = f"cap = Constant<value = float[4] {{1, 3, 16, 16}}>()  {body}"
    assert "has no exact equivalent" in compiled(tmp_path, 10, body).notes
