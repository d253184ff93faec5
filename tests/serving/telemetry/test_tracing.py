"""Traces, as an OTLP receiver on loopback gets them."""

import contextlib
import http.server
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import lowbit
from lowbit.serving.telemetry import tracing
from support import bundles
from support.grpc_client import raw_request, stub_of
from support.repositories import embedder
from support.server import Server, connections_of, envelope, wait_for

FEEDS = {"x": np.ones((2, 3), np.float32)}
STAGES = ["preprocess", "queue", "run", "postprocess"]
CLOCK_NS = 1_000_000


class Receiver:
    def __init__(self):
        self.spans, self.services = [], set()

    def take(self, body, _=None):
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return b""

    def children(self, span_id):
        found = (span for span in self.spans if span.parent_span_id == span_id)
        return sorted(found, key=lambda span: span.start_time_unix_nano)

    def root(self, headers):
        """The one span that continues the caller's. It ends, and so arrives, after its stages."""
        _, trace_id, parent_id, _ = headers["traceparent"].split("-")
        (span,) = wait_for(lambda: self.children(bytes.fromhex(parent_id)))
        assert span.trace_id.hex() == trace_id
        return span

    def stages(self, parent):
        spans = self.children(parent.span_id)
        assert {span.trace_id for span in spans} == {parent.trace_id}
        return [span.name for span in spans]


def attributes(item):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes}


def caller(flags="01"):
    return {"traceparent": f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-{flags}"}


@contextlib.contextmanager
def receiving():
    receiver = Receiver()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            receiver.take(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        receiver.url = f"http://127.0.0.1:{listener.server_port}"
        yield receiver
        listener.shutdown()


@pytest.fixture(scope="module")
def receiver():
    with receiving() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("tracing")
    bundles.scale(folder / "models/scale.lowbit")
    lowbit.compile(embedder(folder / "source").folder, folder / "models/vectors.lowbit", precision="fp32")
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "20", "NO_PROXY": "*"}
    with Server(folder, "models", "--grpc-port=0", "--workers=1", "--access-log", env=env) as running:
        yield running


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_continues_its_callers_trace(server, receiver, protocol):
    headers = caller() | {"x-request-id": protocol}
    if protocol == "http":
        server.post("scale", envelope(FEEDS), headers).ok()
        name = "POST /v2/models/{model}/infer"
    else:
        with stub_of(server) as stub:
            stub.ModelInfer(raw_request("scale", FEEDS), metadata=list(headers.items()))
        name = "inference.GRPCInferenceService/ModelInfer"
    root = receiver.root(headers)
    assert (root.name, receiver.stages(root), receiver.services) == (name, STAGES, {"lowbit"})
    expected = {"lowbit.model": "scale", "lowbit.outcome": "success", "lowbit.request_id": protocol}
    assert expected.items() <= attributes(root).items()
    spans = receiver.children(root.span_id)
    times = [time for span in spans for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert min(np.diff([root.start_time_unix_nano, *times, root.end_time_unix_nano])) > -CLOCK_NS
    (line,) = (entry for entry in server.log() if entry.get("request_id") == protocol)
    assert (line["trace_id"], line["span_id"]) == (root.trace_id.hex(), root.span_id.hex())


def test_a_task_has_its_preprocessing_in_the_worker(server, receiver):
    server.call("POST", "/v1/embeddings", {"input": "red fox"}, headers := caller()).ok()
    assert receiver.stages(receiver.root(headers)) == [*STAGES[:2], "preprocess in worker", *STAGES[2:]]


def test_a_job_continues_the_trace_of_its_submission(server, receiver):
    first, again = (caller() | {"Idempotency-Key": "once"} for _ in range(2))
    job = server.submit("scale", FEEDS, first).ok(202)
    assert server.submit("scale", FEEDS, again).ok(202)["id"] == job["id"]
    server.get(f"/v2/jobs/{job['id']}?wait=30", asking := caller()).ok()
    (run,) = wait_for(lambda: receiver.children(receiver.root(first).span_id))
    assert (run.name, receiver.stages(run)) == ("job infer", ["job queue", "queue", "run"])
    assert run.trace_id == receiver.root(first).trace_id
    assert job["id"] not in str(receiver.root(asking))


def test_a_deadline_shows_where_the_time_went(server, receiver):
    workers, headers = psutil.Process(server.process.pid).children(recursive=True), caller()
    for worker in workers:
        worker.suspend()
    try:
        late = server.post("scale", envelope(FEEDS, parameters={"timeout": 100_000}), headers)
    finally:
        for worker in workers:
            worker.resume()
    late.expect(504, "deadline_exceeded")
    root = receiver.root(headers)
    assert (root.status.code, receiver.stages(root)) == (root.status.STATUS_CODE_ERROR, STAGES[:3])


def test_what_is_not_traced(server, receiver):
    probe, unsampled, unknown = caller(), caller("00"), caller()
    for path in ("/v2/health/ready", "/v2", "/v2/models/stats"):
        server.get(path, probe).ok()
    server.call("POST", "/v2/repository/index", None, probe).ok()
    server.post("scale", envelope(FEEDS), unsampled).ok()
    server.post("scale", envelope(FEEDS), {"traceparent": "näme"}).ok()
    server.get("/v2/made-up", unknown).expect(404, "not_found")
    assert receiver.root(unknown).name == "GET"
    traces = {span.trace_id.hex() for span in receiver.spans}
    assert traces.isdisjoint(headers["traceparent"].split("-")[1] for headers in (probe, unsampled))


def test_a_models_name_is_never_part_of_a_spans_name(tmp_path, receiver):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "20", "NO_PROXY": "*"}
    with Server(tmp_path, "--api-key=secret", env=env) as server:
        assert server.get("/v1/models/owner/made/up", headers := caller()).status == 401
        assert receiver.root(headers).name == "GET /v1/models/{model}"


def test_a_missing_propagator_and_a_mistyped_header_only_warn(tmp_path, receiver):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
        "OTEL_PROPAGATORS": "tracecontext, b3",
        "OTEL_EXPORTER_OTLP_HEADERS": "Authorization: Bearer SECRET",
        "NO_PROXY": "*",
    }
    headers = caller()
    with Server(tmp_path, env=env) as server:
        server.get("/v1/models", headers).ok()
    assert receiver.root(headers).name == "GET /v1/models"
    log = server.log_path.read_text()
    assert "['b3'] in OTEL_PROPAGATORS" in log
    assert "OTEL_EXPORTER_OTLP_HEADERS" in log
    assert "SECRET" not in log


def test_the_stages_in_the_statistics_add_up(server):
    server.result(server.submit("scale", FEEDS).ok(202)).ok()
    server.infer("scale", {}).expect(400, "invalid_input")
    server.infer("scale", FEEDS).ok()
    server.call("POST", "/v1/embeddings", {"input": ["red fox"] * 200}).ok()
    for model in ("scale", "vectors"):
        totals = server.stats(model)["inference_stats"]
        stages = [totals[name] for name in ("compute_input", "queue", "compute_infer", "compute_output")]
        assert all(stage["count"] == totals["success"]["count"] and stage["ns"] > 0 for stage in stages)
        assert sum(stage["ns"] for stage in stages) == pytest.approx(totals["success"]["ns"], abs=1000)


def test_otlp_over_grpc_gets_the_last_spans_at_shutdown(tmp_path):
    receiver, collector = Receiver(), grpc.server(ThreadPoolExecutor(1))
    export = {"Export": grpc.unary_unary_rpc_method_handler(receiver.take)}
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    collector.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, export)])
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
        "OTEL_SERVICE_NAME": "ours",
        "no_grpc_proxy": "127.0.0.1",
    }
    collector.start()
    try:
        with Server(tmp_path, env=env) as server:
            server.get("/v1/models").ok()
    finally:
        collector.stop(None)
    assert ([span.name for span in receiver.spans], receiver.services) == (["GET /v1/models"], {"ours"})


def test_without_the_variables_nothing_is_loaded_or_sent(tmp_path):
    env = {"OTEL_SERVICE_NAME": "ours", "PYTHONPROFILEIMPORTTIME": "1"}  # which lists imports on stderr
    with Server(tmp_path, bundles.scale(tmp_path / "scale.lowbit"), "--access-log", env=env) as server:
        server.post("scale", envelope(FEEDS), caller()).ok()
        ports = {each.laddr.port for each in connections_of(psutil.Process(server.process.pid))}
        assert ports == {int(server.address.rpartition(":")[2])}
    log = server.log_path.read_text()
    assert "lowbit.api.server" in log
    assert not any(
        word in log for word in ("opentelemetry.sdk", "opentelemetry.exporter", "cygrpc", "trace_id")
    )


@pytest.mark.parametrize(
    ("env", "warning"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "otlp, console or none"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "http/protobuf or grpc"),
    ],
)
def test_variables_that_leave_it_off(receiver, monkeypatch, caplog, env, warning):
    for name, value in ({"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url} | env).items():
        monkeypatch.setenv(name, value)
    tracing.configure_tracing()
    assert tracing.tracer is None
    assert warning in caplog.text
