"""Requests as other tools and people send them, and what each mistake is told."""

import gzip
import html
import json
from urllib.parse import quote

import numpy as np
import pytest

from support.bundles import ECHO_TYPES
from support.server import binary_request, envelope, tensor

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def with_x(**changes):
    return {"inputs": [tensor("x", X) | changes]}


def echo(server, dtype, **changes):
    """Sends empty tensors of every other type."""
    inputs = {name: tensor(name, np.empty(0, object if name == "string" else name)) for name in ECHO_TYPES}
    inputs[dtype] |= changes
    return server.post("echo", {"inputs": list(inputs.values()), "outputs": [{"name": f"{dtype}_out"}]})


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "application/json"])
def test_content_type_and_unknown_keys_are_ignored(server, content_type):
    body = with_x(data=X.tolist()) | {
        "model_name": "scale",
        "extra": {"a": [1]},
        "id": None,
        "parameters": None,
    }
    answer = server.post("scale", body, {"Content-Type": content_type} if content_type else {})
    np.testing.assert_array_equal(answer["y"], 2 * X)
    assert answer.json["model_name"] == "scale"
    assert answer.json["id"] == answer.headers["X-Request-ID"]


def test_a_file_saved_with_a_byte_order_mark_and_indents(server):
    text = json.dumps(with_x(data=X.tolist()), indent=2).replace("\n", "\r\n")
    np.testing.assert_array_equal(server.post("scale", text.encode("utf-8-sig"))["y"], 2 * X)


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "expected"),
    [
        ("float32", [], [1.5], [1.5]),
        ("float32", [], 1.5, [1.5]),
        ("float32", [2, 0], [[], []], []),
        ("float32", [3], ["NaN", "Infinity", "-Infinity"], ["NaN", "Infinity", "-Infinity"]),
        ("float16", [3], [0.5, "-Infinity", 65504], [0.5, "-Infinity", 65504]),
        ("int32", [2], [1.0, -3], [1, -3]),
        ("int64", [1], [2**53 + 1], [2**53 + 1]),
        ("bool", [3], [True, 0, 1], [True, False, True]),
        ("string", [2, 1], [["a,]"], ["\\"]], ["a,]", "\\"]),
        ("string", [], ["é"], ["é"]),
    ],
)
def test_json_values(server, dtype, shape, data, expected):
    (output,) = echo(server, dtype, shape=shape, data=data).json["outputs"]
    assert (output["shape"], output["data"]) == (shape, expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int32", 1.5),
        ("int32", 2**40),
        ("int32", "1"),
        ("int32", True),
        ("uint8", -1),
        ("int64", 2**63),
        ("int64", 1e18),
        ("uint64", 2**64),
        ("float32", None),
        ("float32", 1e39),
        ("float32", "1.5"),
        ("float32", True),
        ("float32", {}),
        ("float16", 70000),
        ("bool", 2),
        ("string", 1),
    ],
)
def test_a_value_is_never_silently_changed(server, dtype, value):
    echo(server, dtype, shape=[1], data=[value]).expect(400, "invalid_input", repr(dtype))


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (with_x(name="z"), "no input 'z'; its inputs are ['x']"),
        ({"inputs": []}, "'x' is missing"),
        ({"inputs": with_x()["inputs"] * 2}, "twice"),
        (with_x(datatype="FP64"), "FP64, but the model expects FP32"),
        (with_x(datatype="float"), "use one of"),
        (with_x(shape=[3, 2]), "[3, 2], but the model expects [n, 3]"),
        (with_x(shape=[-1, 3]), "shape"),
        (with_x(shape=[1, 3]), "needs 3 values"),
        (with_x(shape=[3, 3]), "needs 9 values"),
        (with_x(shape=[0, 3]), "needs 0 values"),
        (with_x(data=[[0, 1], [2, 3], [4, 5]]), "nested as [2, 3]"),
        (with_x(data=[[0, 1], [2, 3, 4, 5]]), "nested as [2, 3]"),
        (with_x(data=None), "needs either data or"),
        (with_x(data=None, parameters={"binary_data_size": 24}), "0 bytes are left"),
        (with_x() | {"outputs": [{"name": "z"}]}, "its outputs are ['y', 'total']"),
        (with_x() | {"parameters": {"timeout": "soon"}}, "microseconds"),
        (with_x() | {"parameters": {"binary_data_output": "no"}}, "true or false"),
        (b"", "not an inference request"),
        (b"[1]", "not an inference request"),
        (b'{"inputs": [], "id": "\xff"}', "not an inference request"),
    ],
)
def test_a_mistake_is_told_what_was_expected(server, body, phrase):
    server.post("scale", body).expect(400, "invalid_input", phrase)


@pytest.mark.parametrize("padding", range(4))
def test_binary_tensors_at_any_alignment(server, padding):
    np.testing.assert_array_equal(
        server.post("scale", *binary_request({"x": X}, id="." * padding))["y"], 2 * X
    )


def test_binary_sizes_must_add_up(server):
    body, headers = binary_request({"x": X})
    server.post("scale", body[:-1], headers).expect(400, "invalid_input", "23 bytes are left")
    server.post("scale", body + b"\0", headers).expect(400, "invalid_input", "left over after its inputs")
    server.post("scale", body.replace(b"[2, 3]", b"[1, 3]"), headers).expect(400, "invalid_input", "12 bytes")
    for length in ("0", "-1", "many", str(len(body) + 1)):
        answer = server.post("scale", body, {"Inference-Header-Content-Length": length})
        answer.expect(400, "invalid_input", "Inference-Header-Content-Length")


def test_an_output_overrides_the_binary_default(server):
    outputs = [{"name": "total", "parameters": {"binary_data": False}}, {"name": "y"}]
    answer = server.infer("scale", {"x": X}, outputs=outputs, parameters={"binary_data_output": True})
    split = int(answer.headers["Inference-Header-Content-Length"])
    total, y = json.loads(answer.body[:split])["outputs"]
    assert (total["data"], y["parameters"]) == ([3, 12], {"binary_data_size": 24})
    assert answer.body[split:] == (2 * X).tobytes()


def test_large_bodies_in_every_form(server):
    x = np.random.default_rng(0).standard_normal((200_000, 3), np.float32)
    x[::7919, 1] = np.inf
    np.testing.assert_array_equal(server.post("scale", with_x(shape=x.shape, data=x.tolist()))["y"], 2 * x)
    body, headers = binary_request({"x": x}, outputs=[{"name": "y"}], parameters={"binary_data_output": True})
    two_members = gzip.compress(body[:1000], 1) + gzip.compress(body[1000:], 1)
    for sent, more in (
        (body, {}),
        (iter([body[:9], body[9:]]), {}),
        (two_members, {"Content-Encoding": "gzip"}),
    ):
        assert server.post("scale", sent, headers | more).body.endswith((2 * x).tobytes())


def test_bad_compression(server):
    body = json.dumps(with_x()).encode()
    server.post("scale", body, {"Content-Encoding": "gzip"}).expect(400, "invalid_input", "decompress")
    server.post("scale", body, {"Content-Encoding": "br"}).expect(400, "invalid_input", "use gzip")
    cut = gzip.compress(body)[:-6]
    server.post("scale", cut, {"Content-Encoding": "gzip"}).expect(400, "invalid_input", "cut short")


def test_the_highest_version_is_the_default(server):
    assert server.infer("versioned", {"x": X}).json["model_version"] == "10"
    np.testing.assert_array_equal(server.infer("versioned", {"x": X})["y"], 10 * X)
    np.testing.assert_array_equal(server.infer("versioned/versions/2", {"x": X})["y"], 2 * X)
    for version in ("3", "0", "latest"):
        server.infer(f"versioned/versions/{version}", {"x": X}).expect(404, "not_found", "[2, 10]")


def test_missing_and_broken_models(server):
    server.infer("absent", {"x": X}).expect(404, "not_found", "'scale'")
    server.infer("damaged", {"x": X}).expect(503, "not_ready", "damaged.lowbit is damaged")
    server.get("/v2/models/unloadable/ready").expect(503, "not_ready", "graph")
    server.infer("stats", {"x": X}).expect(503, "not_ready", "rename")
    assert server.metric("lowbit_model_ready", model="damaged") == 0
    server.get("/v3").expect(404, "not_found")
    answer = server.get("/v2/models/scale/infer")
    answer.expect(405, "method_not_allowed")
    assert answer.headers["Allow"] == "POST"


def test_statistics_and_metrics_count_the_same_requests(server):
    name = 'odd "näme" 1'
    for _ in range(5):
        np.testing.assert_array_equal(server.infer(quote(name), {"x": X})["y"], 3 * X)
    server.infer(quote(name), {"z": X}).expect(400, "invalid_input")

    stats = server.stats(quote(name))
    assert (stats["inference_count"], stats["execution_count"]) == (10, 5)
    assert [stats["inference_stats"][kind]["count"] for kind in ("success", "fail")] == [5, 1]
    assert [(entry["batch_size"], entry["compute_infer"]["count"]) for entry in stats["batch_stats"]] == [
        (2, 5)
    ]
    latency = stats["latency_ms"]
    assert 0 < latency["compute"]["p50"] < latency["request"]["p50"] <= latency["request"]["p95"]
    assert latency["request"]["p95"] <= latency["request"]["p99"]

    assert server.metric("lowbit_requests_total", model=name, outcome="success") == 5
    assert server.metric("lowbit_requests_total", model=name, outcome="invalid_input") == 1
    for phase in ("request", "queue", "compute"):
        assert server.metric(f"lowbit_{phase}_duration_seconds_count", model=name) == 5
    assert [server.metric("lowbit_batch_size_bucket", model=name, le=le) for le in ("1.0", "2.0")] == [0, 5]
    assert server.metric("lowbit_requests_in_progress") == server.metric("lowbit_bytes_in_progress") == 0


def test_report_and_openapi(server):
    assert server.get("/v2/models/scale/report").json["measured_on"] == "nothing"
    page = server.get("/v2/models/odd%20%22n%C3%A4me%22%201/report?format=html")
    assert page.headers["Content-Type"] == "text/html; charset=utf-8"
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert 'odd "näme" 1, version 1' in html.unescape(page.body.decode())
    server.get("/v2/models/scale/report?format=pdf").expect(400, "invalid_input", "html")
    assert server.get("/docs").status == 200
    paths = server.get("/openapi.json").json["paths"]
    operation = paths["/v2/models/{name}/versions/{version}/infer"]["post"]
    assert {parameter["name"] for parameter in operation["parameters"]} == {"name", "version"}
    assert operation["requestBody"]["content"]["application/json"]["schema"]["required"] == ["inputs"]


def test_request_ids(server):
    assert server.get("/v2", {"X-Request-ID": "trace-1"}).headers["X-Request-ID"] == "trace-1"
    assert (
        server.post("absent", envelope({}), {"X-Request-ID": "trace-2"}).headers["X-Request-ID"] == "trace-2"
    )
    made_up = {server.get("/v2", {"X-Request-ID": "x" * 500}).headers["X-Request-ID"] for _ in range(3)}
    assert len(made_up) == 3


def test_a_wrong_method_is_told_all_the_right_ones(server):
    answer = server.call("POST", "/v2/models/scale/variables/a/b")
    answer.expect(405, "method_not_allowed")
    assert answer.headers["Allow"] == "GET, PUT, DELETE"
