"""The gRPC server. It runs on the HTTP server's event loop, with its addresses, limits and certificate."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc

from lowbit.api.grpc.calls import CALLS
from lowbit.api.grpc.health import health_handlers
from lowbit.api.grpc.messages import HEALTH, INFERENCE
from lowbit.api.grpc.middleware import CallMiddleware
from lowbit.api.listeners import address_of, listen
from lowbit.api.tls import Certificate
from lowbit.errors import InvalidInputError
from lowbit.serving.service import Service
from lowbit.serving.settings import Settings

_LARGEST_OPTION = 2**31 - 1
_UNREAD_BYTES = 1 << 20
_MIN_PING_INTERVAL_MS = 1000
_SETTLE_SECONDS = 0.2


class GrpcServer:
    def __init__(self, service: Service, port: int, certificate: Certificate | None) -> None:
        """Binds the port. It must be called on the event loop."""
        self._closing = asyncio.Event()
        self._server = grpc.aio.server(options=_options(service.settings))
        self._middleware = middleware = CallMiddleware(service)
        inference = {
            method.name: middleware.wrap(method, *CALLS[method.name]) for method in INFERENCE.methods
        }
        health = health_handlers(service, middleware, self._closing)
        self._server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(INFERENCE.full_name, inference),
                grpc.method_handlers_generic_handler(HEALTH.full_name, health),
            ]
        )
        # gRPC cannot take over a socket, and does not say why a port is refused, so we try it first.
        with listen(service.settings.server.host, port, "--grpc-port") as listeners:
            self.addresses = [address_of(each) for each in listeners]
        for address in _to_bind(self.addresses):
            try:
                if certificate is None:
                    self._server.add_insecure_port(address)
                else:
                    self._server.add_secure_port(address, _credentials(certificate))
            except RuntimeError:
                raise InvalidInputError(
                    f"gRPC cannot listen on {address}; choose another --grpc-port."
                ) from None

    async def start(self) -> None:
        await self._server.start()

    async def drain(self, grace_seconds: float) -> None:
        """Stops without cancelling the next call of a busy client.

        gRPC cancels a call that crosses its notice to go away, and clients do not retry that. So replies are
        held back until the notice is out: a client that waits for a reply sends nothing meanwhile.
        """
        self._middleware.may_reply.clear()
        await asyncio.sleep(_SETTLE_SECONDS)
        asyncio.get_running_loop().call_later(_SETTLE_SECONDS, self._middleware.may_reply.set)
        await self.stop(grace_seconds)

    async def stop(self, grace_seconds: float | None) -> None:
        """Refuses new calls, and cancels those that have not ended after this long."""
        self._closing.set()
        await self._server.stop(grace_seconds)


def _to_bind(addresses: Sequence[str]) -> Sequence[str]:
    """gRPC takes either wildcard for all IPv4 and IPv6 addresses, so a second would clash with the first."""
    return addresses[:1] if addresses[0].startswith("0.0.0.0:") else addresses


def _credentials(certificate: Certificate) -> grpc.ServerCredentials:
    in_use = certificate.pem

    def renewed() -> Any:
        """gRPC calls this for each new connection. None keeps the certificate in use."""
        nonlocal in_use
        if certificate.pem is in_use:
            return None
        in_use = certificate.pem
        return grpc.ssl_server_certificate_configuration([in_use])

    return grpc.dynamic_ssl_server_credentials(grpc.ssl_server_certificate_configuration([in_use]), renewed)


def _options(settings: Settings) -> list[tuple[str, int]]:
    connections, requests = settings.connections, settings.requests
    options = {
        "grpc.so_reuseport": 0,  # or a second server would silently share the port
        "grpc.max_receive_message_length": requests.max_body_bytes,
        "grpc.max_metadata_size": connections.max_header_bytes,
        "grpc.absolute_max_metadata_size": connections.max_header_bytes,
        "grpc.max_allowed_incoming_connections": connections.max_connections,
        "grpc.server_handshake_timeout_ms": connections.header_timeout_seconds * 1e3,
        "grpc.max_connection_idle_ms": connections.keep_alive_seconds * 1e3,
        # A peer that stops answering pings is dropped, with the replies that it has not read.
        "grpc.keepalive_time_ms": connections.keep_alive_seconds * 1e3,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": _MIN_PING_INTERVAL_MS,
        # What a call may send before we read it. Left to itself, gRPC would raise that without bound.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": _UNREAD_BYTES,
        # gRPC would cancel part of a burst at random. Our own queue refuses it, with the right status.
        "grpc.server.max_pending_requests": _LARGEST_OPTION,
        "grpc.server.max_pending_requests_hard_limit": _LARGEST_OPTION,
    }
    return [(name, int(min(value, _LARGEST_OPTION))) for name, value in options.items()]
