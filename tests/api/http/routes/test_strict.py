"""A route that changes something refuses what it does not understand, and changes nothing."""

import re

import numpy as np
import pytest

from support import bundles
from support.server import Server, envelope, tensor

R = "/v2/repository/models/m"
X = {"x": np.zeros((1, 3), np.float32)}
VALUE = {"x": np.full(3, 9, np.float32)}
OFFSET = "/v2/models/m/variables/offset"
RIGHT_FORM = '{"parameters": {"version": 1}}'
ONLY_COMPUTE = ("infer", "index", "quantize", "dequantize", "scale", "embeddings", "rerank", "classify")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    with Server(folder, "--workers", 1) as server:
        for start in (1, 2):
            server.upload("m", bundles.shift(folder / "m.lowbit", start)).ok()
        server.write("m", "offset", {"x": np.full(3, 5, np.float32)}).ok()
        yield server


@pytest.fixture
def server(running):
    before = running.index("m"), running.get("/v2/jobs").ok()
    yield running
    assert (running.index("m"), running.get("/v2/jobs").ok()) == before
    assert [running.infer(model, X)["y"][0, 0] for model in ("m", "m/versions/1")] == [5, 1]


@pytest.mark.parametrize("action", ["load", "unload"])
@pytest.mark.parametrize(
    "body",
    [{"version": 1}, {"parameter": {"version": 1}}, {"parameters": {"versions": [1]}}, b"1", b"version=1"],
)
def test_a_misplaced_version(server, action, body):
    server.call("POST", f"{R}/{action}", body).expect(400, "invalid_input", RIGHT_FORM)
    server.call("POST", f"{R}/{action}?version=1").expect(400, "invalid_input", RIGHT_FORM)


@pytest.mark.parametrize("version", [None, "", 0, True, [1], 1.5])
def test_a_version_that_is_no_number_does_not_mean_all(server, version):
    server.change("m", "unload", version=version).expect(400, "invalid_input", "whole number")


def test_every_route_that_changes_something_refuses_a_query_and_every_delete_a_body(server):
    checked = 0
    for template, operations in server.get("/openapi.json").ok()["paths"].items():
        path = re.sub(r"\{.*?\}", "1", template.replace("{name}", "m").replace("{variable}", "offset"))
        for method in map(str.upper, operations.keys() - {"get"}):
            if path.rpartition("/")[2] not in ONLY_COMPUTE:
                server.call(method, f"{path}?dry_run=1").expect(400, "invalid_input", "'dry_run'")
                checked += 1
            if method == "DELETE":
                server.call(method, path, {"version": 1}).expect(400, "invalid_input", "no body")
    assert checked >= 12


@pytest.mark.parametrize(
    ("method", "path", "feeds"), [("PUT", OFFSET, VALUE), ("POST", "/v2/models/m/jobs", X)]
)
@pytest.mark.parametrize(
    ("fields", "in_tensor", "phrase"),
    [
        ({"version": 1}, {}, "`version`"),
        ({"model_version": "1"}, {}, "/versions/N"),
        ({"model_name": "other"}, {}, "/versions/N"),
        ({"parameters": {"version": 1}}, {}, "'version'"),
        ({}, {"log2_scale": 1}, "`log2_scale`"),
        ({}, {"parameters": {"log2_scale": 1}}, "outermost parameters"),
    ],
)
def test_unknown_fields_beside_tensors(server, method, path, feeds, fields, in_tensor, phrase):
    body = {"inputs": [tensor("x", feeds["x"]) | in_tensor], **fields}
    server.call(method, path, body).expect(400, "invalid_input", phrase)


def test_what_stock_clients_send_is_understood(running):
    body = envelope(
        X, id="a", model_name="m", model_version="2", parameters={"priority": 1, "timeout": 10**8}
    )
    body["outputs"] = [{"name": "y", "parameters": {"binary_data": False}}]
    assert running.result(running.call("POST", "/v2/models/m/jobs", body).ok(202))["y"][0, 0] == 5
    assert running.infer("m", X, unknown=1)["y"][0, 0] == 5  # inference changes nothing, and stays lenient
