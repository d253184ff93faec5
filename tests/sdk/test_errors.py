"""Each refusal is an error of its own type, which keeps what the server said."""

import pickle

import numpy as np
import pytest

from lowbit_client import (
    AccessError,
    Client,
    ConflictError,
    InvalidInputError,
    LowbitError,
    NotFoundError,
    NotReadyError,
    ServerError,
    TooLargeError,
)
from sdk.relay import Reply

FEEDS = {"x": [[1, 2, 3]]}


@pytest.mark.parametrize(
    ("key", "call", "kind", "status", "code"),
    [
        ("all", lambda c: c.infer("scale", {"x": [[1, 2]]}), InvalidInputError, 400, "invalid_input"),
        ("all", lambda c: c.submit("scale", {}), InvalidInputError, 400, "invalid_input"),
        ("all", lambda c: c.upload("junk", b"junk"), InvalidInputError, 400, "invalid_bundle"),
        (None, lambda c: c.infer("scale", FEEDS), AccessError, 401, "unauthorized"),
        ("calls", lambda c: c.jobs(), AccessError, 403, "forbidden"),
        ("calls", lambda c: c.upload("big", bytes(32 << 20)), AccessError, 403, "forbidden"),
        ("all", lambda c: c.infer("absent", FEEDS), NotFoundError, 404, "not_found"),
        ("all", lambda c: c.metadata(".."), NotFoundError, 404, "not_found"),
        ("all", lambda c: c.delete("scale", version=1), ConflictError, 409, "conflict"),
        ("all", lambda c: c.infer("scale", {"x": np.ones((3 << 20, 3))}), TooLargeError, 413, "too_large"),
        ("all", lambda c: c.upload("big", bytes(32 << 20)), TooLargeError, 413, "too_large"),
        ("all", lambda c: c.infer("damaged", FEEDS), NotReadyError, 503, "not_ready"),
    ],
)
def test_the_server_refuses(connect, key, call, kind, status, code):
    with pytest.raises(LowbitError) as raised:
        call(connect(key=key, retry_seconds=0))
    error = pickle.loads(pickle.dumps(raised.value))  # as from a process pool
    assert (type(error), error.status, error.code) == (kind, status, code)
    assert error.request_id
    assert str(error).endswith(".")


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda c: c.infer("scale", {"y": [1]}), r"its inputs are \['x'\]"),
        (lambda c: c.infer("scale", np.ones((1, 3))), "pass a dict"),
        (lambda c: c.infer("scale", FEEDS, timeout=-1), "timeout"),
        (lambda c: c.infer("scale/versions/1", FEEDS), "cannot be a name"),
        (lambda c: c.infer("", FEEDS), "cannot be a name"),
        (lambda c: c.metadata("stats"), "stats"),
        (lambda c: c.infer("stats", FEEDS), "stats"),
        (lambda c: c.submit("scale", FEEDS, idempotency_key="a\r\nb"), "idempotency_key"),
        (lambda c: c.upload("m", "absent.lowbit"), "absent.lowbit"),
        (lambda c: c.compile("m", "absent.onnx"), "absent.onnx"),
        (lambda c: c.compile("m", b"", calibration={"x": [[1], [1, 2]]}), "'x'"),
        (lambda c: c.compile("m", b"", calibration=np.ones((4, 3))), "calibration"),
        (lambda c: c.compile("m", b"", max_error=float("nan")), "option"),
        (lambda c: c.download("scale", ".", version=1), "name a file"),
        (lambda c: c.dequantize([1], dtype="nonsense"), "dtype"),
    ],
)
def test_the_client_refuses(server, call, phrase):
    with Client(server.url, "all") as client, pytest.raises(InvalidInputError, match=phrase) as raised:
        call(client)
    assert isinstance(raised.value, ValueError)
    assert raised.value.status is None


@pytest.mark.parametrize("url", ["", [], "ftp://localhost", "http://localhost:port", "localhost?a=1", None])
def test_a_wrong_url_is_refused_at_once(url):
    with pytest.raises(InvalidInputError, match="URL"):
        Client(url)


def test_a_url_and_a_key_work_as_people_paste_them(server):
    with Client(f" {server.address}/\n", "calls\n") as client:
        assert client.metadata("scale")["name"] == "scale"
    with pytest.raises(InvalidInputError) as raised:
        Client(server.url, "secret\r\nX-Other: 1")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("reply", [Reply(200), Reply(200, b'{"hello": 1}'), Reply(302), Reply(418, b"[]")])
def test_something_other_than_lowbit_is_named_as_such(relay, connect, reply):
    client = connect(relay.url.replace("//", "//user:secret@"))
    relay.play(reply)
    with pytest.raises(ServerError, match="check the URL") as raised:
        client.infer("scale", FEEDS)
    assert "secret" not in str(raised.value)


def test_probes_answer_false(client):
    assert not client.ready("absent")
    assert not client.ready("damaged")
    assert not client.ready("scale", version=2)
