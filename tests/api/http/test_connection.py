"""Limits on heads, on clients that stall, and on the number of connections."""

import asyncio
import contextlib
import http.client
import json
import socket
from unittest import mock

import psutil
import pytest
import uvicorn

from lowbit.api.http.connection import limited_connection
from lowbit.api.http.reply import Reply
from lowbit.serving.settings import ConnectionLimits
from support import bundles
from support.server import Answer, Server, connections_of, envelope, form, wait_for

LIVE = "/v2/health/live"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connections")
    limits = ("--max-header-bytes", 2000, "--max-connections", 4)
    timeouts = ("--header-timeout-seconds", 2, "--body-timeout-seconds", 1, "--max-upload-bytes", "1MB")
    with Server(folder, bundles.ones(folder / "ones.lowbit"), *limits, *timeouts) as running:
        yield running


def open_connections(server):
    return [each for each in connections_of(psutil.Process(server.process.pid)) if each.raddr]


def raw(server, data):
    connection = server.connect()
    connection.connect()
    connection.sock.sendall(data)
    return connection.sock


def answer_to(server, data):
    with raw(server, data) as peer, http.client.HTTPResponse(peer) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())


def test_a_replys_head_and_body_leave_in_one_write():
    async def main():
        config = uvicorn.Config(Reply([b"body"], []), interface="asgi3", log_config=None, access_log=False)
        state = uvicorn.Server(config).server_state
        connection = limited_connection(ConnectionLimits(), 30)(config, state, {})
        transport = mock.Mock(**{"is_closing.return_value": False, "get_extra_info.return_value": None})
        connection.connection_made(transport)
        connection.data_received(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await asyncio.gather(*state.tasks)
        return [call.args[0] for call in transport.write.call_args_list]

    (written,) = asyncio.run(main())
    assert written.startswith(b"HTTP/1.1 200")
    assert written.endswith(b"\r\n\r\nbody")


def test_a_head_is_limited_whether_or_not_it_ends(server):
    assert server.call("GET", LIVE, bytes(5000), {"X-Filler": "a" * 1500}).status == 200
    server.get(LIVE, {"X-Filler": "a" * 3000}).expect(431, "headers_too_large", "--max-header-bytes")
    answer_to(server, b"GET /" + b"a" * 3000).expect(431, "headers_too_large")
    answer_to(server, b"not http\r\n\r\n").expect(400, "invalid_input", "HTTP")


def test_silent_clients_are_dropped_and_a_kept_alive_one_is_not(server):
    with contextlib.closing(server.connect()) as kept, raw(server, b"") as silent:
        kept.request("GET", LIVE)
        Answer.read(kept).ok()
        answer_to(server, b"GET / HTTP/1.1\r\nHost").expect(408, "header_timeout", "--header-timeout-seconds")
        assert silent.recv(1) == b""
        kept.request("GET", LIVE)
        Answer.read(kept).ok()


def test_a_client_that_never_reads_its_reply_is_dropped(server):
    with contextlib.closing(server.begin_infer("ones", {"size": [8_000_000]})) as connection:
        assert connection.sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        wait_for(lambda: not open_connections(server))


def test_past_the_connection_limit_only_probes_are_answered(server):
    wait_for(lambda: not open_connections(server))
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            connection = stack.enter_context(contextlib.closing(server.connect()))
            connection.request("GET", "/v2")
            Answer.read(connection).ok()
        refused = server.get("/v2")
        refused.expect(429, "queue_full", "--max-connections")
        assert refused.headers["Connection"] == "close"
        assert server.get(LIVE).status == 200
    wait_for(lambda: server.get("/v2").status == 200)


def test_a_bundle_sent_as_a_form_is_told_how_to_send_it(server):
    server.call("PUT", "/v2/repository/models/m", *form(model=b"PK")).expect(400, "invalid_input", "-T")


@pytest.mark.parametrize(("method", "route"), [("PUT", ""), ("POST", "/compile")])
def test_an_upload_that_is_too_large_or_stalls_leaves_nothing(server, method, route):
    def send(body, **headers):
        if route:
            headers["Content-Type"] = "multipart/form-data; boundary=fence"
        return server.call(method, f"/v2/repository/models/m{route}", body, headers)

    start = b'--fence\r\nContent-Disposition: form-data; name="model"\r\n\r\n'
    send(None, **{"Content-Length": str(10**12)}).expect(413, "too_large", "--max-upload-bytes")
    send(iter([start, bytes(2 << 20)])).expect(413, "too_large", "--max-upload-bytes")
    send(start, **{"Content-Length": "1000"}).expect(408, "body_timeout")
    assert not list(server.data_dir.glob("staging/[!.]*"))
    assert not server.index("m")


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
@pytest.mark.parametrize("piece_bytes", [1, 50, 10_000])
def test_an_offer_to_upgrade_is_served_as_http_1_with_its_body(server, protocol, piece_bytes):
    def request(size, chunked):
        body = json.dumps(envelope({"size": [size]})).encode()
        head = b"POST /v2/models/ones/infer HTTP/1.1\r\nHost: localhost\r\nUpgrade: %b\r\n" % protocol
        head += b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAMAAABk\r\n"
        if chunked:
            return head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)

    data = request(1, False) + request(2, True) + request(3, False)
    with raw(server, b"") as peer, peer.makefile("rb") as replies:
        for start in range(0, len(data), piece_bytes):
            peer.sendall(data[start : start + piece_bytes])
        for size in (1, 2, 3):
            assert replies.readline().startswith(b"HTTP/1.1 200")
            length = int(http.client.parse_headers(replies)["Content-Length"])
            assert json.loads(replies.read(length))["outputs"][0]["data"] == [1] * size


def test_connect_is_refused(server):
    answer_to(server, b"CONNECT localhost:1 HTTP/1.1\r\n\r\n").expect(400, "invalid_input")
