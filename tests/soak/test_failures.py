"""Killed workers, bad requests and SIGTERM, each under sixteen clients whose every answer is checked."""

import contextlib
import itertools
import signal
import socket
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

from support import bundles
from support.bundles import TABLE, lookup_feeds
from support.server import Answer, Server, binary_request, connections_of, is_gone, steady_load, wait_for

pytestmark = pytest.mark.slow

CLIENTS = 16
TURNS = 2000  # long enough for requests to queue and share batches


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, bundles.slow_lookup(tmp_path / "lookup.lowbit"), "--workers", 2) as running:
        yield running


def index_of(number):
    """Each request has its own, so that an answer that reaches the wrong caller is seen."""
    return np.random.default_rng(number).integers(len(TABLE), size=(1 + number % 3, 8))


def ask(server, number):
    index = index_of(number)
    np.testing.assert_array_equal(server.infer("lookup", lookup_feeds(index, TURNS))["y"], TABLE[index])


def test_killing_a_worker_twenty_times_fails_no_request(server, show):
    numbers = itertools.count()
    with steady_load(lambda: ask(server, next(numbers)), CLIENTS) as answers:
        for kill in range(1, 21):
            wait_for(lambda: server.metric("lowbit_workers") == 2)
            server.workers()[kill % 2].kill()
            wait_for(lambda kill=kill: server.metric("lowbit_worker_deaths_total") == kill)
    show(kills=kill, right_answers=len(answers))
    assert server.stats("lookup")["outcomes"] == {"success": len(answers)}


def test_a_fifth_of_the_requests_are_bad_and_only_they_fail(server, show):
    def send(number):
        if number % 5:
            ask(server, number)
            return "good"
        feeds = lookup_feeds(index_of(number), TURNS)
        mistake, index, code = [
            ("wrong_shape", feeds["index"][..., None], "invalid_input"),
            ("wrong_type", feeds["index"].astype(np.float32), "invalid_input"),
            ("out_of_range", feeds["index"] + len(TABLE), "inference_failed"),
        ][number // 5 % 3]
        server.infer("lookup", feeds | {"index": index}).expect(400, code)
        return mistake

    numbers = itertools.count()
    with steady_load(lambda: send(next(numbers)), CLIENTS) as kinds:
        wait_for(lambda: len(kinds) >= 3000, seconds=150)
    stats = server.stats("lookup")
    show(**Counter(kinds), batches=stats["execution_count"])
    assert stats["execution_count"] < kinds.count("good"), "good and bad requests must have shared batches"
    assert server.metric("lowbit_worker_deaths_total") == 0
    assert len(server.log_path.read_text().splitlines()) < 10, "callers' mistakes must not fill the log"


def test_sigterm_under_load_loses_nothing_and_leaves_nothing(server, show):
    """A request counts as accepted once the server has its head, which ``100 Continue`` shows."""
    numbers = itertools.count()

    def send():
        index = index_of(next(numbers))
        body, headers = binary_request(lookup_feeds(index, 5 * TURNS))
        headers |= {"Content-Length": str(len(body)), "Expect": "100-continue"}
        with contextlib.closing(server.connect()) as connection:
            try:
                connection.request("POST", "/v2/models/lookup/infer", None, headers)
                accepted = connection.sock.recv(12, socket.MSG_PEEK)
            except ConnectionError:
                accepted = b""
            if not accepted:
                time.sleep(0.01)
                return "refused"
            connection.send(body)
            np.testing.assert_array_equal(Answer.read(connection)["y"], TABLE[index])
            return "answered"

    family = [psutil.Process(server.process.pid), *server.workers()]
    in_use = {Path(region.path) for each in family for region in each.memory_maps()}
    assert not [path for path in in_use if path.is_relative_to("/dev/shm") or str(path).startswith("/SYSV")]
    named = [each for process in family for each in connections_of(process, "unix") if each.laddr]
    assert not named, "a socket with a name would outlive its process"

    with steady_load(send, CLIENTS) as outcomes:
        wait_for(lambda: len(outcomes) >= 200)
        server.process.send_signal(signal.SIGTERM)
        before = len(outcomes)
        assert server.process.wait(30) == 0
    show(answered=outcomes.count("answered"), answered_after_the_signal=outcomes[before:].count("answered"))
    assert "refused" not in outcomes[:before]
    assert "answered" in outcomes[before:]
    assert all(map(is_gone, family))
    with pytest.raises(ConnectionRefusedError):
        server.get("/v2/health/live")
