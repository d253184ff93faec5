"""Retries, through a relay that refuses requests or loses the real server's replies."""

import asyncio
import email.utils
import socket
from types import SimpleNamespace

import numpy as np
import pytest

from lowbit_client import Client, DeadlineError, OverloadedError, ServerError, UnreachableError
from sdk.relay import CUT_REPLY, LOSE_REPLY, PASS, STALL, Relay, Reply, busy
from support import bundles

FEEDS, Y = {"x": np.float32([[1, 2, 3]])}, [[2, 4, 6]]
START = 1_800_000_000


@pytest.fixture
def dead_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def clock(monkeypatch):
    """The SDK's clock, which moves only when the SDK sleeps."""
    fake = SimpleNamespace(now=START)
    fake.time = fake.monotonic = lambda: fake.now
    fake.sleep = lambda seconds: setattr(fake, "now", fake.now + seconds)

    async def sleep(seconds):
        fake.sleep(seconds)

    for module in ("session", "operation"):
        monkeypatch.setattr(f"lowbit_client.{module}.time", fake)
    monkeypatch.setattr(
        "lowbit_client.operation.asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep})
    )
    return fake


def test_retry_after_is_honoured_in_seconds(relay, connect, clock):
    relay.play(PASS, busy("1"))
    assert connect(relay.url).infer("scale", FEEDS)["y"].tolist() == Y
    _, refused, retried = relay.seen
    assert 1 <= clock.now - START <= 1.1
    assert retried.body == refused.body


def test_retry_after_is_honoured_as_a_date(relay, clock):
    due = START + 2
    relay.play(busy(email.utils.formatdate(due, usegmt=True)))
    with Client(relay.url, "calls") as client:
        client.server_metadata()
    assert due <= clock.now <= due + 0.1


@pytest.mark.parametrize("text", ["soon", "-5", "", "Mon, 01 Jan 99999999999 00:00:00 GMT"])
def test_a_senseless_retry_after_is_ignored(relay, text):
    relay.play(busy(text))
    with Client(relay.url, "calls") as client:
        assert client.server_metadata()["name"] == "lowbit"


def test_a_wait_past_the_limits_is_not_begun(relay, connect):
    client = connect(relay.url)
    relay.play(busy("3600"), busy("20"))
    with pytest.raises(OverloadedError, match="Full"):
        client.infer("scale", FEEDS)
    with pytest.raises(DeadlineError, match="Full"):
        client.infer("scale", FEEDS, timeout=10)
    assert len(relay.seen) == 2


def test_retries_back_off_and_end(relay, connect, clock):
    relay.play(*[Reply(502)] * 50)
    with pytest.raises(ServerError, match="502"):
        connect(relay.url, retry_seconds=0.5).index()
    assert 2 <= len(relay.seen) <= 5


@pytest.mark.parametrize("status", [400, 404, 500, 504, 507])
def test_the_final_answers_of_a_server_are_not_retried(relay, status):
    relay.play(Reply(status, b'{"error": "No.", "code": "final"}'))
    with Client(relay.url, "calls") as client, pytest.raises(Exception, match=r"^No\.$"):
        client.index()
    assert len(relay.seen) == 1


def test_lost_replies_never_duplicate_a_job(relay, connect, client):
    before = len(client.jobs("scale"))
    relay.play(PASS, LOSE_REPLY, CUT_REPLY, Reply(502), PASS, LOSE_REPLY, PASS, CUT_REPLY)
    job = connect(relay.url).submit("scale", FEEDS)
    assert job.result(timeout=60)["y"].tolist() == Y
    assert sum(seen.method == "POST" for seen in relay.seen) == 4
    assert len(client.jobs("scale")) == before + 1


def test_lost_replies_never_duplicate_a_compile(relay, connect, client, new_model, tmp_path):
    (tmp_path / "model.onnx").write_bytes(bundles.adding(np.ones(3, np.float32)).SerializeToString())
    relay.play(LOSE_REPLY)
    job = connect(relay.url).compile(new_model, tmp_path / "model.onnx")
    job.cancel()
    assert [len(seen.body) for seen in relay.seen[:2]] == [len(relay.seen[0].body)] * 2
    assert [status["id"] for status in client.jobs(new_model)] == [job.id]


def test_files_start_again_from_their_first_byte(relay, connect, new_model, tmp_path):
    client, bundle = connect(relay.url), bundles.scale(tmp_path / "scale.lowbit")
    relay.play(LOSE_REPLY, PASS, CUT_REPLY, PASS, LOSE_REPLY)
    assert client.upload(new_model, bundle)["version"] == "1"
    assert client.download(new_model, tmp_path / "back", version=1).read_bytes() == bundle.read_bytes()
    client.delete(new_model, version=1)  # its second attempt finds nothing, and that is success
    assert [seen.method for seen in relay.seen] == ["PUT", "PUT", "GET", "GET", "DELETE", "DELETE"]


def test_a_silent_attempt_is_given_up_and_made_again(relay, connect):
    relay.play(STALL)
    assert connect(relay.url, timeout=0.5).server_metadata()["name"] == "lowbit"


def test_replicas_are_tried_in_turn_and_one_that_works_is_kept(server, relay, connect, dead_url):
    with Relay(server, prefix="/behind/a/proxy") as healthy:
        relay.play(Reply(503))
        client = connect([dead_url, relay.url, healthy.url])
        for _ in range(3):
            assert client.infer("scale", FEEDS)["y"].tolist() == Y
    assert (len(relay.seen), len(healthy.seen)) == (1, 4)


def test_no_server(connect, dead_url):
    client = connect(dead_url, retry_seconds=0.2)
    assert not client.live()
    with pytest.raises(UnreachableError, match=dead_url) as raised:
        client.index()
    assert isinstance(raised.value, ConnectionError)
