"""The ASGI middleware that makes each request's span. It is left out when tracing is off."""

import asyncio
import re
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

if TYPE_CHECKING:
    from lowbit.serving.telemetry.tracer import Tracer

# Probes, metrics, the pages' files and the status page's polls would bury the traces that matter.
_TRACED = re.compile(r"/v\d/(?!health/|models/.*/ready$|models/stats$|repository/index$)")
# Under /v1/models, a name may hold slashes.
_NAMED_PART = re.compile(r"/(model|version|job|variable)s/(?:(?<=/v1/models/)(?s:.*)|(?!stats$)[^/]+)")
_JOB_ID = re.compile(r"(?<=/jobs/)[^/]+")  # whoever has it can read the result
_MAYBE_NO_ROUTE = (403, 404, 405)
_MAX_PATH_CHARACTERS = 512


class TracingMiddleware:
    def __init__(self, app: ASGIApp, tracer: "Tracer") -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "http" and _TRACED.search(scope["path"]):
            await self._request(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], _JOB_ID.sub("{job}", scope["path"])[:_MAX_PATH_CHARACTERS]
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        attributes = {"http.request.method": method, "url.path": path, "url.scheme": scope["scheme"]}

        async def note_reply(message: Message) -> None:
            if status := message.get("status"):
                request_id = dict(message["headers"])[b"x-request-id"].decode()
                span.set_attributes({"http.response.status_code": status, "lowbit.request_id": request_id})
                if status not in _MAYBE_NO_ROUTE:  # callers must not be able to make up span names
                    route = _NAMED_PART.sub(r"/\1s/{\1}", path)
                    span.set_attribute("http.route", route)
                    span.update_name(f"{method} {route}")
                if status >= 500:
                    self._tracer.fail(str(status))
            await send(message)

        with self._tracer.serving(method, headers, attributes) as span:
            await self._app(scope, receive, note_reply)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def close_at_end(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                await asyncio.to_thread(self._tracer.close)
            await send(message)

        await self._app(scope, receive, close_at_end)
