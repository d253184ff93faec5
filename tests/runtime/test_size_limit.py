"""The message for an input that is longer than a model's table of positions."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

from lowbit import Runner
from lowbit.errors import InferenceError
from support import bundles

POSITIONS = """length = Shape<start = 1>(ids)
    zero = Constant<value_ints = [0]>()
    positions = Slice(table, zero, length)
    words = Gather(table, ids)
    placed = Add(words, positions)
    y = Mul(placed, mask)"""
MULTIPLES = """target = Constant<value_ints = [0, -1, 16]>()
    groups = Reshape(mask, target)
    axes = Constant<value_ints = [2]>()
    y = ReduceSum<keepdims = 0>(groups, axes)"""


def runner(tmp_path, body, limit=1, batchable=True):
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        text (int64[n, length] ids, float[n, length] mask) => (float[n, m] y) {{ {body} }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.arange(limit, dtype=np.float32), "table"))
    return Runner(bundles._write(tmp_path / "m.lowbit", model, batchable))


def feeds(length, rows=2):
    return {"ids": np.ones((rows, length), np.int64), "mask": np.ones((rows, length), np.float32)}


@pytest.mark.parametrize("batchable", [True, False])
@pytest.mark.parametrize(("limit", "length"), [(512, 600), (512, 513), (77, 78), (514, 100_000)])
def test_the_message_names_the_input_its_size_and_the_limit(tmp_path, batchable, limit, length):
    model = runner(tmp_path, POSITIONS, limit, batchable)
    for size in (length, length + 1):
        with pytest.raises(InferenceError, match=f"'ids' has size {size} on axis 1, .* is {limit};.*'mask'"):
            model.run(feeds(size, rows=8))
    np.testing.assert_array_equal(model.run(feeds(limit))["y"][0], 1 + np.arange(limit))


def test_positions_that_the_caller_sends_have_a_limit_too(tmp_path):
    model = runner(tmp_path, "found = Gather(table, ids)  y = Mul(found, mask)", 64)
    with pytest.raises(InferenceError, match=r"size 70 on axis 1, .* is 64;"):
        model.run(feeds(70, rows=1) | {"ids": np.arange(70)[None]})


def test_other_mistakes_are_not_taken_for_a_limit(tmp_path):
    bad_value = feeds(100)
    bad_value["ids"][0, 64:] = 9999
    unequal = feeds(100) | {"mask": np.ones((2, 64), np.float32)}
    for body, wrong in [(POSITIONS, bad_value), (POSITIONS, unequal), (MULTIPLES, feeds(100))]:
        with pytest.raises(InferenceError, match="cannot run on these inputs"):
            runner(tmp_path, body, 512).run(wrong)
