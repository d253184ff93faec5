"""Listening on IPv4, IPv6 and both."""

import contextlib
import socket

import pytest

from lowbit.api.listeners import address_of, listen
from lowbit.errors import InvalidInputError
from support.server import Answer, Server

ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
ABSENT = "2001:db8::1"  # reserved for documentation, so binding to it fails


def resolve_to(monkeypatch, *addresses):
    found = [entry for each in addresses for entry in socket.getaddrinfo(each, 0, type=socket.SOCK_STREAM)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)


@ipv6
def test_the_ipv6_wildcard_takes_both_families():
    with listen("::", 0) as listeners:
        port = listeners[0].getsockname()[1]
        for address in ("127.0.0.1", "::1"):
            with socket.create_connection((address, port), timeout=10) as peer:
                assert peer.getpeername()[:2] == (address, port)


@ipv6
def test_a_name_listens_on_each_of_its_addresses_that_the_machine_has(monkeypatch):
    resolve_to(monkeypatch, "::1", ABSENT, "127.0.0.1", "::1")
    with listen("name", 0) as listeners:
        port = listeners[0].getsockname()[1]
        assert list(map(address_of, listeners)) == [f"127.0.0.1:{port}", f"[::1]:{port}"]


def test_an_address_of_another_machine_is_refused():
    with pytest.raises(InvalidInputError, match="--host"), listen(ABSENT, 0):
        pass


@ipv6
def test_a_server_on_ipv6_loopback_with_a_short_keep_alive(tmp_path):
    with Server(tmp_path, "--host", "[::1]", "--keep-alive-seconds", 1) as server:
        assert server.url.startswith("http://[::1]:")
        assert server.get("/v2/jobs").ok()["jobs"] == []  # an admin route, which is open on loopback
        with contextlib.closing(server.begin("GET", "/v2")) as connection:
            Answer.read(connection).ok()
            connection.sock.settimeout(20)
            assert connection.sock.recv(1) == b""
