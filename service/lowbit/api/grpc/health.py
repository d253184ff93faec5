"""gRPC's standard health service. It reports readiness, and under the name ``liveness``, liveness."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

import grpc

from lowbit.api.grpc.calls import passes
from lowbit.api.grpc.messages import HEALTH, INFERENCE, Message, request_class, response_class
from lowbit.api.grpc.middleware import Call, CallMiddleware
from lowbit.serving.errors import NotFoundError
from lowbit.serving.service import Service

_LIVENESS = "liveness"
_UNKNOWN = "SERVICE_UNKNOWN"
_WATCH_SECONDS = 0.25


def health_handlers(
    service: Service, middleware: CallMiddleware, closing: asyncio.Event
) -> dict[str, "grpc.RpcMethodHandler[bytes, bytes]"]:
    """Watches end once ``closing`` is set, so that they do not hold up the shutdown."""
    check, watch = HEALTH.methods_by_name["Check"], HEALTH.methods_by_name["Watch"]
    return {
        "Check": middleware.wrap(check, None, _check),
        "Watch": grpc.unary_stream_rpc_method_handler(
            partial(_watch, service, closing), request_class(watch).FromString
        ),
    }


def _status(service: Service, name: str) -> str:
    if name == _LIVENESS:
        return "SERVING"
    if name not in ("", INFERENCE.full_name):
        return _UNKNOWN
    return "SERVING" if passes(service.check_ready) else "NOT_SERVING"


async def _check(call: Call) -> dict[str, str]:
    if (status := _status(call.service, call.request.service)) == _UNKNOWN:
        raise NotFoundError(
            f"There is no service {call.request.service!r}; leave it empty for readiness, or ask for"
            f" {_LIVENESS!r}."
        )
    return {"status": status}


async def _watch(
    service: Service, closing: asyncio.Event, request: Message, _: object
) -> AsyncIterator[bytes]:
    response, last = response_class(HEALTH.methods_by_name["Watch"]), None
    while True:
        if (status := _status(service, request.service)) != last:
            last = status
            yield response(status=status).SerializeToString()
        if closing.is_set():
            return
        await asyncio.sleep(_WATCH_SECONDS)
