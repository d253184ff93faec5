"""The ASGI middleware around every request: its id, the Origin check, error replies and its log line.

It also calls the inference handlers directly, as FastAPI's routing takes longer than a small model does.
"""

from __future__ import annotations  # or send_with_id builds its annotations on every request

import re
import time
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowbit.api.access import Access, Role
from lowbit.api.http.errors import error_reply, translate
from lowbit.api.http.exchange import Exchange
from lowbit.api.http.inference import infer
from lowbit.api.http.tasks import TASK_PATHS, TaskHandler
from lowbit.api.protocol.request_log import RequestIds, log_request
from lowbit.errors import LowbitError
from lowbit.serving.models.registry import Registry
from lowbit.serving.settings import RequestLimits

_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_ALWAYS_LOGGED_STATUSES = (500, 507)


class RequestMiddleware:
    def __init__(
        self,
        routes: ASGIApp,
        registry: Registry,
        tasks: TaskHandler,
        access: Access,
        limits: RequestLimits,
        access_log: bool,
    ) -> None:
        self._routes = routes
        self._registry = registry
        self._tasks = tasks
        self._limits = limits
        self._access_log = access_log
        self._access = access
        self._ids = RequestIds()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._routes(scope, receive, send)
            return
        started = time.monotonic()
        exchange = Exchange(scope, receive, self._limits)
        headers = exchange.headers
        request_id = self._ids.choose(headers.get(b"x-request-id"))
        exchange.request_id = request_id.decode()
        status = 0

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            return send(message)

        bug = None
        try:
            if b"origin" in headers:
                self._access.check_origin(headers[b"origin"], headers.get(b"host", b""))
            if scope["method"] == "POST" and (match := _INFER_PATH.fullmatch(scope["path"])):
                self._access.check_key(Role.CALLER, headers.get(b"authorization"))
                reply = await infer(exchange, self._registry.resolve(match[1], match[2]))
                await reply(scope, receive, send_with_id)
            elif scope["method"] == "POST" and scope["path"] in TASK_PATHS and b"prefer" not in headers:
                self._access.check_key(Role.CALLER, headers.get(b"authorization"))
                reply = await self._tasks.answer(exchange, TASK_PATHS[scope["path"]])
                await reply(scope, receive, send_with_id)
            else:
                await self._routes({**scope, "lowbit.exchange": exchange}, receive, send_with_id)
        except Exception as error:
            bug = None if isinstance(error, LowbitError) else error
            if not status:
                exchange.error = translate(error, scope)
                await error_reply(exchange.error, scope)(scope, receive, send_with_id)
        failed = bug is not None or status in _ALWAYS_LOGGED_STATUSES
        if self._access_log or failed:
            fields = {"request_id": exchange.request_id, "method": scope["method"], "path": scope["path"]}
            log_request(
                fields | {"status": status}, time.monotonic() - started, bug or exchange.error, failed
            )
        if exchange.error is not None:
            # Its frames hold it and the body: a cycle, which only a much later collection would free.
            exchange.error.__traceback__ = None
            exchange.error = None
