"""Each limit refuses what is past it, names its flag, and leaves the server serving."""

import gzip
import json
import sys
import time

import numpy as np
import psutil
import pytest

from support import bundles
from support.bundles import lookup_feeds
from support.server import Server, binary_request, envelope, tensor, wait_for

X = np.ones((1, 3), np.float32)
INFER = "/v2/models/scale/infer"


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tight")
    bundles.scale(folder / "models/scale.lowbit")
    bundles.slow_lookup(folder / "models/lookup.lowbit")
    bundles.ones(folder / "models/ones.lowbit")
    limits = {
        "LOWBIT_MAX_BODY_BYTES": "1MB",
        "LOWBIT_MAX_DECOMPRESSED_BYTES": "2MiB",
        "LOWBIT_MAX_TENSOR_BYTES": "4Mi",
        "LOWBIT_MAX_QUEUE_BYTES": "500kB",
        "LOWBIT_MAX_QUEUE_REQUESTS": "4",
        "LOWBIT_MAX_TENSOR_RANK": "4",
        "LOWBIT_MAX_JSON_DEPTH": "8",
        "LOWBIT_MAX_WORKER_MEMORY_BYTES": "600MB",
        "LOWBIT_BODY_TIMEOUT_SECONDS": "1",
    }
    with Server(folder, "models", "--workers", 1, env=limits) as running:
        yield running
        assert running.infer("scale", {"x": X})["total"] == 3
        assert (
            running.metric("lowbit_requests_in_progress") == running.metric("lowbit_bytes_in_progress") == 0
        )


@pytest.fixture
def paused(tight):
    """The server, with its workers stopped so that requests pile up."""
    workers = tight.workers()
    for worker in workers:
        worker.suspend()
    yield lambda: [worker.resume() for worker in workers]
    for worker in workers:
        worker.resume()


def test_a_declared_gigabyte_is_refused_before_it_is_sent(tight):
    answer = tight.finish(tight.begin("POST", INFER, None, {"Content-Length": str(10**9)}))
    answer.expect(413, "too_large", "1000000 bytes", "--max-body-bytes")
    assert answer.headers["Connection"] == "close"


def test_a_client_that_sends_everything_first_still_sees_the_refusal(tight):
    tight.post("scale", bytes(20 << 20)).expect(413, "too_large", "--max-body-bytes")
    tight.post("scale", iter([bytes(1 << 20)] * 20)).expect(413, "too_large", "--max-body-bytes")


def test_a_client_on_a_slow_link_still_sees_the_refusal(tight):
    def slowly():
        for _ in range(20):
            yield bytes(1 << 20)
            time.sleep(0.15)

    tight.post("scale", slowly()).expect(413, "too_large", "--max-body-bytes")


def test_a_body_that_expands_too_far(tight):
    body = gzip.compress(bytes(50 << 20), 1)
    tight.post("scale", body, {"Content-Encoding": "gzip"}).expect(
        413, "too_large", "--max-decompressed-bytes"
    )


def test_a_stalled_body(tight):
    tight.post("scale", b"{", {"Content-Length": "100"}).expect(408, "body_timeout", "--body-timeout-seconds")


def test_json_depth_counts_brackets_outside_strings(tight):
    def nested(depth):
        return envelope({"x": X}, id='\\"[[[[[[[[[\\', extra=json.loads("[" * depth + "]" * depth))

    assert tight.post("scale", nested(7))["total"] == 3
    tight.post("scale", nested(8)).expect(400, "invalid_input", "--max-json-depth")
    tight.post("scale", b"[" * 900_000).expect(400, "invalid_input", "--max-json-depth")


def test_tensor_rank_and_size(tight):
    def with_shape(*shape):
        return tight.post("scale", {"inputs": [tensor("x", X) | {"shape": shape}]})

    with_shape(1, 1, 1, 1, 3).expect(400, "invalid_input", "--max-tensor-rank")
    with_shape(2**40, 3).expect(413, "too_large", "--max-tensor-bytes")
    with_shape(2**70, 0).expect(413, "too_large", "--max-tensor-bytes")
    tight.infer("ones", {"size": [2**21]}).expect(400, "inference_failed", "--max-tensor-bytes")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_workers_memory(tight):
    only_total = [{"name": "total"}]
    tight.infer("ones", {"size": [250_000_000]}, outputs=only_total).expect(400, "inference_failed")
    assert tight.infer("ones", {"size": [10_000_000]}, outputs=only_total)["total"] == 1


def test_a_full_queue_answers_429_and_blocks_nothing_else(tight, paused):
    held = [tight.begin_infer("lookup", lookup_feeds(1)) for _ in range(4)]
    wait_for(lambda: tight.metric("lowbit_requests_in_progress", model="lookup") == 4)
    refused = tight.infer("lookup", lookup_feeds(1))
    refused.expect(429, "queue_full", "--max-queue-requests")
    assert refused.headers["Retry-After"] == "1"
    assert tight.get("/v2/health/ready").status == 200
    held.append(tight.begin_infer("scale", {"x": X}))
    wait_for(lambda: tight.metric("lowbit_requests_in_progress", model="scale") == 1)
    paused()
    assert [tight.finish(connection).status for connection in held] == [200] * 5


def test_the_queue_is_bounded_in_bytes_but_takes_one_request_of_any_legal_size(tight, paused):
    body, headers = binary_request({"x": np.ones((50_000, 3), np.float32)})
    held = tight.begin("POST", INFER, body, headers)
    wait_for(lambda: tight.metric("lowbit_bytes_in_progress", model="scale") == len(body))
    tight.post("scale", body, headers).expect(429, "queue_full", "--max-queue-bytes")
    paused()
    assert tight.finish(held).status == 200


@pytest.mark.parametrize(("route", "status"), [("infer", 400), ("infer", 504), ("jobs", 400)])
def test_a_failed_request_gives_its_memory_back_at_once(tmp_path, route, status):
    index = np.zeros((1, 2 << 20), np.int64)
    feeds = {"index": index} if status == 400 else lookup_feeds(index)
    body, headers = binary_request(feeds, parameters={"timeout": 1000})
    with Server(tmp_path, bundles.slow_lookup(tmp_path / "m.lowbit"), "--workers", 1) as server:
        server.infer("m", lookup_feeds(1)).ok()
        [worker], process, sizes = server.workers(), psutil.Process(server.process.pid), []
        worker.suspend()
        try:
            held = server.begin_infer("m", lookup_feeds(1))
            for _ in range(16):
                assert server.call("POST", f"/v2/models/m/{route}", body, headers).status == status
                sizes.append(process.memory_info().rss)
        finally:
            worker.resume()
        server.finish(held).ok()
    assert max(sizes) - min(sizes) < 4 * index.nbytes
