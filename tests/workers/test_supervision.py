"""Workers that die, hang or meet bad input, and a server that is told to stop."""

import contextlib
import signal
import time

import numpy as np
import psutil
import pytest

from support import bundles
from support.bundles import FOREVER, TABLE, lookup_feeds
from support.server import Server, connections_of, is_gone, steady_load, wait_for


def serve_lookup(folder, *arguments):
    return Server(folder, bundles.slow_lookup(folder / "lookup.lowbit"), *arguments)


def wait_until_running(server, count=1):
    """Until the only worker has been computing for a moment."""
    wait_for(lambda: server.metric("lowbit_workers") == 1 and server.stats("lookup")["queued"] == 0)
    wait_for(lambda: server.metric("lowbit_requests_in_progress") == count)
    (worker,) = server.workers()
    before = worker.cpu_times().user
    wait_for(lambda: worker.cpu_times().user > before + 0.02)
    return worker


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    with serve_lookup(tmp_path_factory.mktemp("single"), "--workers", 1, "--stuck-seconds", 0.3) as running:
        yield running


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(single):
    single.infer("lookup", lookup_feeds(0))
    (worker,) = single.workers()
    worker.suspend()
    first = single.begin_infer("lookup", lookup_feeds(0))
    wait_for(lambda: single.metric("lowbit_requests_in_progress") == 1)
    indices = [[[1]], [[2], [3]], [[99]], [[4, 5]], [[6], [7], [8]], [[9, 0]], [[1] * 200], [[2] * 200]]
    waiting = [single.begin_infer("lookup", lookup_feeds(index)) for index in indices]
    wait_for(lambda: single.stats("lookup")["queued"] == len(indices))
    before = single.stats("lookup")["execution_count"]
    worker.resume()

    assert single.finish(first).status == 200
    for index, connection in zip(indices, waiting, strict=True):
        if index == [[99]]:
            single.finish(connection).expect(400, "inference_failed", "99")
        else:
            np.testing.assert_array_equal(single.finish(connection)["y"], TABLE[np.array(index)])
    # The first, one for each of two widths, and one for each row that is too long to join.
    assert single.stats("lookup")["execution_count"] - before == 5


def test_a_request_that_kills_two_workers_fails_by_itself(single):
    poison = single.begin_infer("lookup", lookup_feeds(0, FOREVER))
    worker = wait_until_running(single)
    worker.kill()
    wait_for(lambda: not worker.is_running())
    worker = wait_until_running(single)
    innocent = single.begin_infer("lookup", lookup_feeds(3))
    worker.kill()
    single.finish(poison).expect(400, "worker_crashed")
    assert single.finish(innocent)["y"] == TABLE[3]


def test_an_endless_request_gets_504_and_its_worker_is_replaced(single):
    single.infer("lookup", lookup_feeds(0))
    (worker,) = single.workers()
    single.infer("lookup", lookup_feeds(0, FOREVER), parameters={"timeout": 100_000}).expect(
        504, "deadline_exceeded", "0.1 s"
    )
    assert single.infer("lookup", lookup_feeds(2))["y"] == TABLE[2]
    assert is_gone(worker)


def test_work_is_dropped_when_its_caller_leaves_or_its_deadline_passes(single):
    single.infer("lookup", lookup_feeds(0))
    (worker,) = single.workers()
    before = single.stats("lookup")["execution_count"]
    worker.suspend()
    first = single.begin_infer("lookup", lookup_feeds(0))
    wait_for(lambda: single.metric("lowbit_requests_in_progress") == 1)
    leaving = [single.begin_infer("lookup", lookup_feeds(0, FOREVER)) for _ in range(3)]
    wait_for(lambda: single.stats("lookup")["queued"] == 3)
    for connection in leaving:
        connection.close()
    single.infer("lookup", lookup_feeds(0, FOREVER), parameters={"timeout": 1000}).expect(
        504, "deadline_exceeded"
    )
    wait_for(lambda: single.stats("lookup")["queued"] == 0)
    worker.resume()
    assert single.finish(first).status == 200
    assert single.stats("lookup")["execution_count"] == before + 1
    assert single.stats("lookup")["outcomes"]["caller_gone"] == 3


def test_a_model_that_cannot_stay_up_is_unready_until_it_can(tmp_path):
    with serve_lookup(tmp_path, bundles.scale(tmp_path / "scale.lowbit"), "--workers", 1) as server:
        digest = server.get("/v2/models/lookup/config").json["parameters"]["digest"]["string_value"]
        (copy,) = server.data_dir.rglob(f"{digest}.lowbit")
        (victim,) = (w for w in server.workers() if any(m.path == str(copy) for m in w.memory_maps()))
        hidden = copy.rename(tmp_path / "hidden")
        victim.kill()
        server.infer("lookup", lookup_feeds(1)).expect(503, "not_ready", "keep dying")
        server.get("/v2/models/lookup/ready").expect(503, "not_ready", "Cannot read the bundle")
        assert server.get("/v2/health/ready").status == 200
        assert server.infer("scale", {"x": np.ones((1, 3), np.float32)})["total"] == 3

        hidden.rename(copy)
        wait_for(lambda: server.get("/v2/models/lookup/ready").status == 200)
        assert server.infer("lookup", lookup_feeds(1))["y"] == TABLE[1]


def test_a_pool_grows_while_requests_wait_and_shrinks_when_idle(tmp_path):
    with serve_lookup(tmp_path, "--idle-seconds", 0.3) as server:
        parameters = server.get("/v2/models/lookup/config").json["parameters"]
        if parameters["max_workers"]["string_value"] == "1":
            pytest.skip("needs a quota of two CPUs")
        assert len(server.workers()) == 1
        with steady_load(lambda: server.infer("lookup", lookup_feeds(1, 30_000))["y"]):
            wait_for(lambda: server.stats("lookup")["workers"] >= 2)
        wait_for(lambda: len(server.workers()) == 1)
        assert server.infer("lookup", lookup_feeds(1))["y"] == TABLE[1]
        assert server.metric("lowbit_worker_deaths_total") == 0


def test_sigterm_turns_readiness_off_then_drains_then_stops_the_workers(tmp_path):
    with serve_lookup(
        tmp_path, "--workers", 1, "--shutdown-delay-seconds", 1, "--drain-seconds", "inf"
    ) as server:
        (worker,) = server.workers()
        worker.suspend()
        accepted = [server.begin_infer("lookup", lookup_feeds(index)) for index in range(8)]
        wait_for(lambda: server.metric("lowbit_requests_in_progress") == 8)
        server.process.send_signal(signal.SIGTERM)
        worker.terminate()  # as a service manager does; the worker must carry on
        wait_for(lambda: server.get("/v2/health/ready").status == 503)
        wait_for(
            lambda: all(c.status != "LISTEN" for c in connections_of(psutil.Process(server.process.pid)))
        )
        worker.resume()
        for index, connection in enumerate(accepted):
            assert server.finish(connection)["y"] == TABLE[index]
        assert server.process.wait(30) == 0
        assert not worker.is_running()
        assert not [entry for entry in server.log() if entry["level"] != "info"]


def test_what_outlasts_the_drain_gets_503(tmp_path):
    with serve_lookup(tmp_path, "--drain-seconds", 0.2) as server:
        endless = server.begin_infer("lookup", lookup_feeds(0, FOREVER))
        worker = wait_until_running(server)
        server.process.send_signal(signal.SIGTERM)
        server.finish(endless).expect(503, "not_ready", "stopped")
        assert server.process.wait(30) == 0
        assert not worker.is_running()


def test_a_second_ctrl_c_answers_503_without_waiting(tmp_path):
    with serve_lookup(tmp_path, "--drain-seconds", 1000) as server:
        endless = server.begin_infer("lookup", lookup_feeds(0, FOREVER))
        worker = wait_until_running(server)
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: server.log()[-1]["message"] == "Draining")
        server.process.send_signal(signal.SIGINT)
        server.finish(endless).expect(503, "not_ready", "stopped")
        assert server.process.wait(30) == 0
        assert not worker.is_running()


def test_a_stuck_worker_exits_when_the_server_is_killed(tmp_path):
    with (
        serve_lookup(tmp_path) as server,
        contextlib.closing(server.begin_infer("lookup", lookup_feeds(0, FOREVER))),
    ):
        worker = wait_until_running(server)
        server.process.kill()
        wait_for(lambda: is_gone(worker))


@pytest.mark.slow
def test_a_load_repairs_a_version_whose_private_copy_was_deleted(tmp_path):
    with serve_lookup(tmp_path, "--workers", 1) as server:
        (copy,) = server.data_dir.glob("cache/*.lowbit")
        copy.unlink()
        server.workers()[0].kill()
        wait_for(lambda: server.get("/v2/models/lookup/ready").status == 503)
        server.change("lookup", "load").ok()
        assert server.infer("lookup", lookup_feeds(1))["y"] == TABLE[1]


def share_a_step(server, *requests):
    """Sends (feeds, parameters) pairs so that the only worker takes them together."""
    server.infer("lookup", lookup_feeds(0)).ok()
    wait_for(lambda: server.metric("lowbit_workers") == 1)
    (worker,) = server.workers()
    worker.suspend()
    first = server.begin_infer("lookup", lookup_feeds(0))
    wait_for(lambda: server.metric("lowbit_requests_in_progress") == 1)
    connections = [server.begin_infer("lookup", feeds, parameters=each) for feeds, each in requests]
    wait_for(lambda: server.metric("lowbit_queued_requests") == len(requests))
    worker.resume()
    server.finish(first).ok()
    return worker, connections


@pytest.mark.parametrize(("leaves_by", "index"), [("deadline", 0), ("hang-up", 0), ("hang-up", [0, 0])])
def test_a_request_behind_an_endless_one_is_answered_when_that_caller_leaves(tmp_path, leaves_by, index):
    with serve_lookup(tmp_path, "--workers", 1, "--stuck-seconds", 0.3) as server:
        timeout = {"timeout": 1_000_000} if leaves_by == "deadline" else {}
        worker, (endless, healthy) = share_a_step(
            server, (lookup_feeds(index, FOREVER), timeout), (lookup_feeds(7), {})
        )
        if leaves_by == "deadline":
            server.finish(endless).expect(504, "deadline_exceeded")
        endless.close()
        assert server.finish(healthy)["y"] == TABLE[7]
        wait_for(lambda: is_gone(worker) and len(server.workers()) == 1)


def test_a_worker_is_not_killed_while_a_caller_waits_for_it(single):
    slow_feeds = lookup_feeds(0, FOREVER)
    worker, (slow, brief) = share_a_step(single, (slow_feeds, {}), (lookup_feeds(1), {"timeout": 1_000_000}))
    single.finish(brief).expect(504, "deadline_exceeded")
    time.sleep(1)  # three times --stuck-seconds
    assert not is_gone(worker)
    slow.close()
    wait_for(lambda: is_gone(worker))
