"""Generated graphs keep their meaning at sizes that the compiler never tries, whatever sizes they state."""

import onnx
import pytest

from support.models import build, error, normal, stock
from support.random_graphs import random_graph

SHAPES = ((2, 2, 4), (4, 5, 4), (1, 45, 4), (5, 1, 4))


def with_stale_sizes(model, names):
    """States for every value the shape that it has for one input, as a tracing exporter does."""
    exposed, stale = onnx.ModelProto(), onnx.ModelProto()
    exposed.CopyFrom(model)
    stale.CopyFrom(model)
    inner = [node.output[0] for node in model.graph.node[:-1] if node.op_type != "SequenceConstruct"]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    del stale.graph.output[:]
    for name, value in stock(exposed, {"x": normal(3, 6, 4)}).items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        stated = onnx.helper.make_tensor_value_info(name, kind, [names.get(n, n) for n in value.shape])
        (stale.graph.output if name == "y" else stale.graph.value_info).append(stated)
    return stale


def check(tmp_path, seed):
    model = random_graph(seed)
    source = with_stale_sizes(model, {3: "n", 6: "t"} if seed % 2 else {})
    compiled = build(tmp_path, source, "fp16", exact=True)
    assert "skipped" not in compiled.notes  # The rules are right, and need no rescue.
    assert "slower" not in compiled.notes
    for shape in SHAPES:
        x = normal(*shape)
        assert error(compiled.run(x=x)["y"], stock(model, {"x": x})["y"]) < 5e-3


@pytest.mark.parametrize("seed", range(30))
def test_a_bundle_answers_as_its_source_does(tmp_path, seed):
    check(tmp_path, seed)
