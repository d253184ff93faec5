"""Work that has the server to itself borrows the idle CPUs. Threads start when they are first needed."""

import numpy as np
import psutil
import pytest
from onnx import numpy_helper, parser

import lowbit
from lowbit.runtime.quota import cpu_quota
from support import bundles
from support.server import Server, binary_request, is_gone, wait_for

pytestmark = pytest.mark.skipif(cpu_quota() < 2, reason="there is no CPU to borrow")

W, X = np.split(np.random.default_rng(0).standard_normal((1152, 1024), np.float32), [1024])


def answer(server):
    return server.post("m", *binary_request({"x": X}))["y"]


def test_only_a_lone_request_borrows_threads_and_it_keeps_its_bits(tmp_path):
    text = "m (float[n, 1024] x) => (float[n, 1024] y) { y = MatMul(x, W) }"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(W, "W"))
    lowbit.compile(model, tmp_path / "m.lowbit", precision="fp8")

    with Server(tmp_path, "m.lowbit", "--threads", 1) as server:
        (worker,) = server.workers()
        threads = worker.num_threads()
        expected = answer(server)
        assert worker.num_threads() == threads

    with Server(tmp_path, "m.lowbit") as server:
        (worker,) = server.workers()
        server.upload("other", bundles.scale(tmp_path / "other")).ok()
        (other,) = set(server.workers()) - {worker}
        other.suspend()
        try:
            held = server.begin_infer("other", {"x": np.ones((1, 3), np.float32)})
            wait_for(lambda: server.metric("lowbit_requests_in_progress") == 1)
            np.testing.assert_array_equal(answer(server), expected)
            assert worker.num_threads() == threads
        finally:
            other.resume()
        server.finish(held).ok()

        np.testing.assert_array_equal(answer(server), expected)
        assert worker.num_threads() > threads


@pytest.mark.skipif(not psutil.LINUX, reason="reads each thread's state from /proc")
def test_after_quick_requests_in_a_row_nothing_stays_awake(tmp_path):
    with Server(tmp_path, bundles.scale(tmp_path / "m.lowbit")) as server:
        body, headers = binary_request({"x": np.ones((1, 3), np.float32)})
        connection = server.connect()
        for _ in range(200):
            connection.request("POST", "/v2/models/m/infer", body, headers)
            reply = connection.getresponse()
            reply.read()
            assert reply.status == 200
        connection.close()
        processes = [psutil.Process(server.process.pid), *server.workers()]
        threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
        wait_for(lambda: all(is_gone(each) or each.status() == psutil.STATUS_SLEEPING for each in threads))
