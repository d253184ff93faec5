"""Keys, limits, deadlines and the shutdown, over gRPC."""

import contextlib
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2 as messages

from support import bundles
from support.bundles import TABLE, lookup_feeds
from support.grpc_client import UNLIMITED, bearer, channel_to, raw_request, refused, stub_of
from support.server import LOWBIT, Server, environment, wait_for

KEY, ADMIN = bearer("caller"), bearer("admin")
LOOKUP = raw_request("lookup", lookup_feeds([3]))
INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpc")
    bundles.slow_lookup(folder / "models/lookup/1.lowbit")
    keys = ["--api-key=caller", "--admin-key=admin", "--access-log"]
    limits = ["--max-queue-requests=2", "--max-body-bytes=1MiB", "--body-timeout-seconds=1"]
    with Server(folder, "models", "--grpc-port=0", "--workers=1", *keys, *limits) as running:
        yield running


@pytest.fixture
def stub(server):
    with stub_of(server) as connected:
        yield connected


@contextlib.contextmanager
def paused(server):
    """While its worker is stopped, requests stay in progress."""
    (worker,) = server.workers()
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def in_progress(server, count):
    wait_for(lambda: server.metric("lowbit_requests_in_progress") == count)


@contextlib.contextmanager
def counted(server, outcome):
    before = server.metric("lowbit_requests_total", outcome=outcome)
    yield
    wait_for(lambda: server.metric("lowbit_requests_total", outcome=outcome) == before + 1)


def looked_up(reply):
    return triton.InferResult(reply).as_numpy("y").item() == TABLE[3]


def test_each_call_needs_the_key_that_its_route_does(server, stub):
    assert stub.ServerLive(messages.ServerLiveRequest()).live
    assert stub.ServerReady(messages.ServerReadyRequest()).ready
    assert stub.ModelReady(messages.ModelReadyRequest(name="lookup")).ready
    changes = ("RepositoryModelLoad", "RepositoryModelUnload")
    reads = ("ServerMetadata", "ModelMetadata", "ModelInfer", "ModelConfig", "ModelStatistics")
    for name in (*reads, "RepositoryIndex", *changes):
        for key in (None, bearer("wrong")):
            with refused("UNAUTHENTICATED", "unauthorized", "Bearer"):
                getattr(stub, name)(getattr(messages, f"{name}Request")(), metadata=key)
    for name in changes:
        with refused("PERMISSION_DENIED", "forbidden", "admin key"):
            getattr(stub, name)(getattr(messages, f"{name}Request")(model_name="lookup"), metadata=KEY)
    assert all(looked_up(stub.ModelInfer(LOOKUP, metadata=key)) for key in (KEY, ADMIN))
    entry = next(entry for entry in server.log() if entry.get("path") == INFER)
    assert (entry["status"], entry["code"]) == ("UNAUTHENTICATED", "unauthorized")


def test_a_deadline_and_a_cancellation_free_their_places(server, stub):
    with paused(server):
        with counted(server, "deadline_exceeded"), refused("DEADLINE_EXCEEDED"):
            stub.ModelInfer(LOOKUP, 0.5, KEY)
        hasty = raw_request("lookup", lookup_feeds([3]), parameters={"timeout": {"int64_param": 1000}})
        with counted(server, "deadline_exceeded"), refused("DEADLINE_EXCEEDED", "deadline_exceeded"):
            stub.ModelInfer(hasty, metadata=KEY)
        with counted(server, "caller_gone"):
            call = stub.ModelInfer.future(LOOKUP, 60, KEY)
            in_progress(server, 1)
            call.cancel()
        assert call.code().name == "CANCELLED"
        in_progress(server, 0)
    assert looked_up(stub.ModelInfer(LOOKUP, metadata=KEY))


def test_both_protocols_share_one_queue(server, stub):
    with paused(server):
        calls = [stub.ModelInfer.future(LOOKUP, metadata=KEY) for _ in range(2)]
        in_progress(server, 2)
        with (
            counted(server, "queue_full"),
            refused("RESOURCE_EXHAUSTED", "queue_full", "--max-queue-requests"),
        ):
            stub.ModelInfer(LOOKUP, metadata=KEY)
        server.post("lookup", {}, dict(KEY)).expect(429, "queue_full")
    assert all(looked_up(call.result()) for call in calls)


def test_large_and_stalled_messages_are_refused(server, stub):
    large = raw_request("lookup", lookup_feeds(np.zeros(200_000)))
    for compression in (None, 2):  # gzip
        with refused("RESOURCE_EXHAUSTED"):
            stub.ModelInfer(large, metadata=KEY, compression=compression)
    wait_for(lambda: any(entry.get("code") == "too_large" for entry in server.log()))
    with refused("RESOURCE_EXHAUSTED"):
        stub.ModelInfer(LOOKUP, metadata=[*KEY, ("padding", "x" * 70_000)])
    done = threading.Event()

    def never():
        done.wait(30)
        yield from ()

    with channel_to(server) as channel:
        stalled = [channel.stream_unary(INFER).future(never(), metadata=KEY) for _ in range(20)]
        with refused("UNAUTHENTICATED"):  # before any message is read
            channel.stream_unary(INFER)(never())
        assert looked_up(stub.ModelInfer(LOOKUP, metadata=KEY))
        for call in stalled:
            with refused("DEADLINE_EXCEEDED", "body_timeout", "--body-timeout-seconds"):
                call.result()
    done.set()


def test_unloading_and_loading_a_version(server, stub):
    with triton.InferenceServerClient(server.grpc_address) as client:
        client.unload_model("lookup", headers=dict(ADMIN))
        assert not client.is_model_ready("lookup")
    request = messages.RepositoryModelLoadRequest(
        model_name="lookup", parameters={"version": {"int64_param": 1}}
    )
    stub.RepositoryModelLoad(request, metadata=[*ADMIN, ("x-request-id", "pinning")])
    (change,) = (entry for entry in server.log() if entry.get("event") == "pin")
    assert (change["request_id"], change["client"], change["version"]) == ("pinning", "127.0.0.1", 1)
    (entry,) = server.call("POST", "/v2/repository/index", None, dict(KEY)).ok()
    assert (entry["state"], entry["pinned"]) == ("READY", True)


def test_a_port_in_use_is_named(server, tmp_path):
    port = server.grpc_address.rpartition(":")[2]
    command = [*LOWBIT, "serve", "--port=0", f"--grpc-port={port}"]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=120
    )
    assert done.returncode != 0
    assert "--grpc-port" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_shutdown_turns_health_off_and_finishes_accepted_calls(tmp_path):
    bundles.slow_lookup(tmp_path / "lookup.lowbit")
    options = ["--grpc-port=0", "--workers=1", "--shutdown-delay-seconds=1"]
    with Server(tmp_path, "lookup.lowbit", *options) as server, stub_of(server) as stub:
        with channel_to(server) as channel, paused(server):
            health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", 60)
            assert next(health) == b"\x08\x01"  # SERVING
            call = stub.ModelInfer.future(LOOKUP)
            in_progress(server, 1)
            server.process.send_signal(signal.SIGTERM)
            assert list(health) == [b"\x08\x02"]  # NOT_SERVING, and then the end
            with refused("UNAVAILABLE"):
                stub.ModelInfer(LOOKUP)
        assert looked_up(call.result())
        assert server.process.wait(20) == 0
    assert all(line.startswith("{") for line in server.log_path.read_text().splitlines())


def test_a_shutdown_gives_busy_callers_a_status_that_they_retry(tmp_path):
    def call_until_refused():
        options = [*UNLIMITED, ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(server.grpc_address, options) as channel:
            infer, body = channel.unary_unary(INFER), LOOKUP.SerializeToString()
            try:
                for _ in range(100_000):
                    infer(body, 30)
            except grpc.RpcError as error:
                return error.code().name

    bundles.slow_lookup(tmp_path / "lookup.lowbit")
    with (
        Server(tmp_path, "lookup.lowbit", "--grpc-port=0", "--workers=1") as server,
        ThreadPoolExecutor(8) as pool,
    ):
        callers = [pool.submit(call_until_refused) for _ in range(8)]
        wait_for(lambda: server.metric("lowbit_requests_total", outcome="success") > 500)
        server.process.terminate()
        assert [each.result() for each in callers] == ["UNAVAILABLE"] * 8
