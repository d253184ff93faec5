"""A bundle whose checksums hold may still carry a graph that must not be loaded."""

import numpy as np
import onnx
import pytest
from onnx import helper

import lowbit
from bundle.editing import read_members, rewrite
from lowbit.errors import BundleError
from support.models import build, normal, parse, two_layers


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return build(tmp_path_factory.mktemp("good"), two_layers(), "fp8", keep="W2").path


@pytest.fixture
def model(good):
    return onnx.load_from_string(read_members(good)["graph.onnx"])


def load(good, tmp_path, model):
    return lowbit.Runner(
        rewrite(good, tmp_path / "bad.lowbit", members={"graph.onnx": model.SerializeToString()})
    )


def weight(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("location", "other.bin"),
        ("location", "../weights.bin"),
        ("offset", "-1"),
        ("offset", "1000000"),
        ("offset", "9" * 5000),
        ("offset", "1"),
        ("length", "0"),
        ("length", "64"),
    ],
    ids=lambda text: text[:16],
)
def test_external_data_must_lie_in_the_bundle(good, tmp_path, model, monkeypatch, key, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.bin").write_bytes(bytes(100_000))
    next(entry for entry in weight(model, "W2").external_data if entry.key == key).value = value
    with pytest.raises(BundleError, match=r"bad\.lowbit.*'W2' refers to data outside"):
        load(good, tmp_path, model)


@pytest.mark.parametrize("place", ["constant", "branch", "function", "sparse", "twice"])
def test_external_data_elsewhere_in_the_graph(good, tmp_path, model, place):
    tensor = weight(model, "W2")
    constant = helper.make_node("Constant", [], ["c"], value=tensor)
    if place == "constant":
        model.graph.node.append(constant)
    elif place == "branch":
        body = helper.make_graph([], "body", [], [], [tensor])
        model.graph.node.append(helper.make_node("If", ["x"], ["c"], then_branch=body, else_branch=body))
    elif place == "function":
        model.functions.append(helper.make_function("own", "F", [], ["c"], [constant], []))
    elif place == "sparse":
        model.graph.sparse_initializer.add(values=tensor)
    else:
        model.graph.initializer.append(tensor)
    with pytest.raises(BundleError, match=r"outside the model|twice"):
        load(good, tmp_path, model)


def test_a_graph_that_is_not_protobuf(good, tmp_path):
    with pytest.raises(BundleError, match="damaged graph"):
        lowbit.Runner(rewrite(good, tmp_path / "bad.lowbit", members={"graph.onnx": b"\xff" * 9}))


@pytest.mark.parametrize("role", ["inputs", "outputs"])
@pytest.mark.parametrize("change", [{"name": "other"}, {"dtype": "int32"}])
def test_a_graph_that_is_not_the_one_described(good, tmp_path, role, change):
    def edit(manifest):
        manifest[role][0].update(change)
        manifest["samples"].clear()

    with pytest.raises(BundleError, match="not the stated ones"):
        lowbit.Runner(rewrite(good, tmp_path / "bad.lowbit", edit))


def test_wrong_attributes_are_refused_and_never_crash(good, tmp_path, model):
    (product,) = (node for node in model.graph.node if node.domain == "ai.lowbit")
    for attribute in (each for each in product.attribute if each.name in ("columns", "depth")):
        right = attribute.i
        for attribute.i in (-1, 0, 1, right + 16, 2**31, 2**62):
            with pytest.raises(lowbit.LowbitError):
                load(good, tmp_path, model).run({"x": normal(2, 64)})
        attribute.i = right


def test_a_producer_whose_name_looks_like_another_file_format(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.producer_name = "ORTM"
    assert build(tmp_path, model).run(x=np.ones(2, np.float32))["y"].tolist() == [-1, -1]
