"""Sequences of any lengths share a run. Stock ONNX Runtime on the source, one request at a time, judges."""

import numpy as np
import onnx
import pytest

from lowbit.bundle.reader import open_bundle
from lowbit.runtime.batching import PackedBatching, RowBatching, batching_for
from lowbit.runtime.packed_graph import pack_graph
from lowbit.runtime.session import Session, read_graph
from support.encoders import LONGEST, WIDTH, encoder, tokens
from support.models import assert_same, build, stock
from support.server import Server

REQUESTS = [tokens(1, 17), tokens(2, 6, padding=2), tokens(1, 1), tokens(3, 40, padding=40), tokens(1, 17, 5)]


def packed_answers(compiled):
    strategy = batching_for(compiled.manifest)
    assert isinstance(strategy, PackedBatching)
    assert len({strategy.key(request) for request in REQUESTS}) == 1
    return strategy.split(Session(open_bundle(compiled.path)).run(strategy.join(REQUESTS)), REQUESTS)


@pytest.mark.parametrize("between", ["Identity(q)", "CumSum(q, scalar_one)", "Softmax(q)"])
def test_packed_answers_are_the_source_models_even_at_a_callers_own_padding(tmp_path, between):
    head = "y = Gather<axis = 1>(h2, zero)"
    model = encoder(
        head, positions="Slice(places, zero, length, zero)  scalar_one = Squeeze(one)", between=between
    )
    compiled = build(tmp_path, model, "fp32")
    for request, answer in zip(REQUESTS, packed_answers(compiled), strict=True):
        assert_same(answer, stock(model, request), 2e-3 if not request["attention_mask"][-1].any() else 1e-4)


@pytest.mark.parametrize("precision", ["fp16", "fp8", "int8", "int4"])
def test_token_states_are_bit_identical_alone_and_packed(tmp_path, precision):
    compiled = build(tmp_path, encoder(), precision, calibration="none")
    assert compiled.manifest.token_axes == {"h2": (1,), "y": ()}
    for request, answer in zip(REQUESTS, packed_answers(compiled), strict=True):
        alone = compiled.run(**request)
        np.testing.assert_array_equal(answer["h2"], alone["h2"])
        np.testing.assert_allclose(answer["y"], alone["y"], atol=1e-6)


@pytest.mark.parametrize("heads", ["heads", "computed_heads"])
def test_no_product_sees_the_padding(tmp_path, heads):
    compiled = build(
        tmp_path, encoder("y = Gather<axis = 1>(h2, zero)", heads=heads), "int8", calibration="none"
    )
    for request, answer in zip(REQUESTS, packed_answers(compiled), strict=True):
        np.testing.assert_array_equal(answer["h2"], compiled.run(**request)["h2"])
    model = read_graph(open_bundle(compiled.path))[0]
    assert pack_graph(model, REQUESTS[0])
    operators = [node.op_type for node in model.graph.node]
    assert operators.count("Unpack") == 1
    inside = operators[operators.index("Pack") : operators.index("Unpack")]
    assert inside.count("MatMul") == operators.count("MatMul") == 10


@pytest.mark.parametrize(
    "changes",
    [
        {"head": "y = ReduceMean(h2, one)"},
        {"head": "y = Gather<axis = 1>(h2, last)"},
        {"head": "y = ReduceMax(h2, one)"},
        {"head": "y = Slice(h2, one, length, one)"},
    ],
)
def test_a_model_that_padding_would_change_joins_only_equal_lengths(tmp_path, changes):
    assert type(batching_for(build(tmp_path, encoder(**changes), "fp32").manifest)) is RowBatching


def test_a_server_packs_its_callers_and_a_sequence_that_is_too_long_fails_alone(tmp_path):
    (tmp_path / "models").mkdir()
    model = encoder()
    compiled = build(tmp_path / "models", model, "fp32")
    requests = [tokens(1, length) for length in range(2, 42)]
    with Server(tmp_path, compiled.path, "--workers", "1") as server:
        name, (worker,) = compiled.path.stem, server.workers()
        worker.suspend()
        calls = [server.begin_infer(name, request) for request in requests]
        too_long = server.begin_infer(name, tokens(1, LONGEST + 1))
        server.get("/v2/health/live").ok()
        worker.resume()
        for request, call in zip(requests, calls, strict=True):
            answer = server.finish(call)
            assert_same({key: answer[key] for key in ("h2", "y")}, stock(model, request), 1e-4)
        server.finish(too_long).expect(400, "inference_failed", str(LONGEST))
        assert server.stats(name)["execution_count"] < len(requests) / 2


def test_a_label_that_seldom_changes_does_not_hide_that_padding_counts(tmp_path):
    head = f"""prior = Constant<value_floats = {[30.0] + [0.0] * (WIDTH - 1)}>()
        pooled = ReduceMean<keepdims = 0>(h2, one)  scores = Add(pooled, prior)
        label = ArgMax<axis = 1>(scores)  y = Cast<to = 1>(label)"""
    assert type(batching_for(build(tmp_path, encoder(head), "fp32").manifest)) is RowBatching


@pytest.mark.parametrize(("threshold", "longest"), [(64, 128), (253, LONGEST), (280, LONGEST)])
def test_a_long_neighbour_does_not_change_a_model_that_stretches_long_inputs(tmp_path, threshold, longest):
    """Some rotary embeddings do that."""
    positions = f"""Identity(unit)  most = Constant<value_ints = [{longest}]>()
        threshold = Constant<value_ints = [{threshold}]>()  is_long = Greater(length, threshold)
        extra = Cast<to = 1>(is_long)  stretch = Add(unit, extra)  table = Slice(places, zero, most, zero)
        plain = Slice(table, zero, length, zero)  stretched = Mul(plain, stretch)"""
    model = encoder(positions=positions)
    next(node for node in model.graph.node if node.output == ["h0"]).input[1] = "stretched"
    strategy = batching_for(build(tmp_path, model, "fp32").manifest)
    assert strategy.key(tokens(1, 2)) != strategy.key(tokens(1, threshold + 1))


def test_a_model_with_few_positions_is_packed(tmp_path):
    model = encoder()
    places = next(tensor for tensor in model.graph.initializer if tensor.name == "places")
    places.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(places)[:77], "places"))
    compiled = build(tmp_path, model, "fp32")
    for request, answer in zip(REQUESTS, packed_answers(compiled), strict=True):
        np.testing.assert_allclose(answer["h2"], compiled.run(**request)["h2"], atol=1e-4)
