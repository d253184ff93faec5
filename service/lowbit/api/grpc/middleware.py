"""What surrounds every gRPC call: its id, its key, reading its message, its error status and its log line."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from lowbit.api.access import Access, Role
from lowbit.api.grpc.errors import SERVER_FAULTS, details_of, status_of
from lowbit.api.grpc.messages import Message, request_class, response_class
from lowbit.api.protocol.request_log import RequestIds, log_request, reported_as
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving.errors import CallerGoneError, DeadlineError, StalledBodyError, TooLargeError
from lowbit.serving.service import Service
from lowbit.serving.telemetry import tracing

Context = grpc.aio.ServicerContext[bytes, bytes]

_READS_AT_ONCE = 16
_SLOW_READ_SECONDS = 1.0
# A client gives up a little before our copy of its deadline, which was rounded up and took time to arrive.
_DEADLINE_SLACK_SECONDS = 0.05
_DEADLINE_ROUNDING = 0.01


@dataclass(slots=True)
class Call:
    """One call in progress."""

    service: Service
    context: Context
    headers: dict[bytes, bytes]
    request_id: str
    started: float
    request: Message = None
    size_bytes: int = 0

    @property
    def client(self) -> str | None:
        """The caller's address. gRPC writes it as ``ipv4:HOST:PORT``, or with escaped brackets for IPv6."""
        return urlsplit("//" + unquote(self.context.peer().partition(":")[2])).hostname

    def why_cancelled(self) -> LowbitError:
        """gRPC cancels a handler both when its caller leaves and when its deadline passes."""
        left = self.context.time_remaining()
        slack = _DEADLINE_SLACK_SECONDS + _DEADLINE_ROUNDING * (time.monotonic() - self.started)
        if left is not None and left < slack:
            return DeadlineError("The call passed its deadline; send less work, or allow more time.")
        return CallerGoneError("The caller left before the reply was ready.")


Handler = Callable[[Call], Awaitable[bytes | Mapping[str, Any]]]
"""Returns the reply, serialized or as its fields."""


class CallMiddleware:
    def __init__(self, service: Service) -> None:
        settings = service.settings
        self._service = service
        self._access = Access(settings.access, settings.server.host)
        self._access_log = settings.server.access_log
        self._read_seconds = settings.requests.body_timeout_seconds
        self._ids = RequestIds()
        self._read_slots = asyncio.Semaphore(_READS_AT_ONCE)
        self.may_reply = asyncio.Event()
        self.may_reply.set()

    def wrap(self, method: Any, role: Role | None, handler: Handler) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Serves ``method`` to holders of the key of ``role``, or to anyone if that is None."""
        path = f"/{method.containing_service.full_name}/{method.name}"
        parse, response = request_class(method).FromString, response_class(method)

        async def serve(_: object, context: Context) -> bytes:
            headers = {
                name.encode(): value.encode(errors="replace")
                for name, value in context.invocation_metadata() or ()
                if isinstance(value, str)
            }
            request_id = self._ids.choose(headers.get(b"x-request-id")).decode()
            call = Call(self._service, context, headers, request_id, time.monotonic())
            try:
                self._check_access(role, headers)
                await self._read(call, parse, in_turn=role is not None)
                reply = await handler(call)
                if not isinstance(reply, bytes):
                    reply = json_format.ParseDict(dict(reply), response(), True).SerializeToString()
            except asyncio.CancelledError:
                self._finish(call, path, call.why_cancelled())
                raise
            except Exception as error:
                self._finish(call, path, error)
                error.__traceback__ = None  # its frames hold the message
                reply = b""
            else:
                self._finish(call, path, None)
            await self.may_reply.wait()
            return reply

        async def serve_traced(messages: object, context: Context) -> bytes:
            assert tracing.tracer is not None
            headers = {
                name: text for name, text in context.invocation_metadata() or () if isinstance(text, str)
            }
            with tracing.tracer.serving(
                path[1:], headers, {"rpc.system.name": "grpc", "rpc.method": path[1:]}
            ):
                return await serve(messages, context)

        traced = tracing.tracer is not None and role is not None  # probes would bury the traces that matter
        # As a stream of one message, or gRPC would read all of it before the key is checked.
        return grpc.stream_unary_rpc_method_handler(serve_traced if traced else serve)

    def _check_access(self, role: Role | None, headers: dict[bytes, bytes]) -> None:
        if b"origin" in headers:  # a web page, through a gRPC-Web proxy
            self._access.check_origin(headers[b"origin"], b"")
        if role is not None:
            self._access.check_key(role, headers.get(b"authorization"))
        if role is Role.ADMIN:
            self._access.check_direct(headers)

    async def _read(self, call: Call, parse: Callable[[bytes], Message], in_turn: bool) -> None:
        """Reads the message, a few at a time.

        Its size and model are unknown until it is whole, so no queue can refuse it sooner, and a burst of
        large ones would otherwise all be in memory at once. A slow sender gives up its turn and carries on.
        """
        loop, slot = asyncio.get_running_loop(), None
        if in_turn:
            await self._read_slots.acquire()
            slot = loop.call_later(_SLOW_READ_SECONDS, lambda: release())

        def release() -> None:
            nonlocal slot
            if slot is not None:
                slot.cancel()
                slot = None
                self._read_slots.release()

        try:
            async with asyncio.timeout(self._read_seconds):
                data = await call.context.read()
        except TimeoutError:
            raise StalledBodyError(
                "The message did not arrive in time; send faster or raise --body-timeout-seconds."
            ) from None
        finally:
            release()
        if not isinstance(data, bytes):  # gRPC does not say which
            raise TooLargeError("The message is over --max-body-bytes, or the call has none.")
        try:
            call.request, call.size_bytes = parse(data), len(data)
        except DecodeError as error:
            raise InvalidInputError(f"The message is not valid ({error}); see inference.proto.") from None

    def _finish(self, call: Call, path: str, cause: Exception | None) -> None:
        trailers = [("x-request-id", call.request_id)]
        status, call.request = grpc.StatusCode.OK, None
        if cause is not None:
            error = reported_as(cause)
            status = status_of(error)
            trailers.append(("lowbit-error-code", error.code))
            call.context.set_code(status)
            call.context.set_details(details_of(error))
        call.context.set_trailing_metadata(tuple(trailers))
        if tracing.tracer is not None:
            tracing.tracer.annotate(request_id=call.request_id, status=status.name)
            if status in SERVER_FAULTS:
                tracing.tracer.fail(status.name)
        failed = status is grpc.StatusCode.INTERNAL
        if self._access_log or failed:
            fields = {"request_id": call.request_id, "method": "gRPC", "path": path, "status": status.name}
            log_request(fields, time.monotonic() - call.started, cause, failed)
