"""Turns any error into ``{"error": ..., "code": ...}`` with the right status."""

import asyncio
import contextlib
import re

import orjson
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lowbit.api.access import ForbiddenError, UnauthorizedError
from lowbit.api.http.reply import JSON_TYPE, Reply
from lowbit.api.protocol.request_log import describe, reported_as
from lowbit.errors import InvalidInputError, LowbitError
from lowbit.serving import errors

_LINGER_SECONDS = 30.0
_LINGER_IDLE_SECONDS = 2.0
_OPENAI_PATH = re.compile(r"/v1/(?!rerank$|classify$)")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class MethodError(LowbitError):
    code = "method_not_allowed"


class StalledHeadError(LowbitError):
    code = "header_timeout"


class HeadTooLargeError(LowbitError):
    code = "headers_too_large"


_STATUSES: dict[type, int] = {
    InvalidInputError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    errors.NotFoundError: 404,
    MethodError: 405,
    errors.StalledBodyError: 408,
    StalledHeadError: 408,
    errors.ConflictError: 409,
    errors.TooLargeError: 413,
    errors.QueueFullError: 429,
    HeadTooLargeError: 431,
    errors.CallerGoneError: 499,
    errors.NotReadyError: 503,
    errors.DeadlineError: 504,
    errors.StorageError: 507,
}
_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


class _ClosingReply(Response):
    """An error reply that closes the connection, after discarding the unread body while it keeps coming.

    Closing at once would reset the connection under a client that reads only when it has sent everything.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*self.raw_headers, (b"connection", b"close")]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await asyncio.wait_for(receive(), _LINGER_IDLE_SECONDS)).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


def status_of(error: LowbitError) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


def error_from_code(code: str, message: str) -> LowbitError:
    """Rebuilds a failed job's error from its stored code and message."""
    kinds: list[type[LowbitError]] = [LowbitError]
    for kind in kinds:
        if kind.code == code:
            return kind(message)
        kinds += kind.__subclasses__()
    return errors.InternalError(message)


def error_body(error: LowbitError, path: str = "") -> bytes:
    """On the routes of OpenAI's and Cohere's clients, in the form that the client shows to its user."""
    message = describe(error)
    if _OPENAI_PATH.match(path):
        kind = _OPENAI_TYPES.get(
            status_of(error), "server_error" if status_of(error) >= 500 else "invalid_request_error"
        )
        return orjson.dumps({"error": {"message": message, "type": kind, "param": None, "code": error.code}})
    for_cohere = {"message": message} if path in ("/v1/rerank", "/v2/rerank") else {}
    return orjson.dumps({**for_cohere, "error": message, "code": error.code})


def error_reply(error: LowbitError, scope: Scope) -> Response:
    status = status_of(error)
    body = error_body(error, scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")))
    if status in (408, 413):
        return _ClosingReply(body, status, media_type="application/json")
    return Reply([body], [JSON_TYPE, *_HEADERS.get(status, ())], status)


def translate(error: Exception, scope: Scope) -> LowbitError:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "body"
        return InvalidInputError(f"The request's {place} is wrong ({first['msg']}); see /docs for its form.")
    if isinstance(error, HTTPException):
        if error.status_code == 404:
            return errors.NotFoundError(f"There is no route {scope['path']}; /docs lists the routes.")
        if error.status_code == 405:
            return MethodError(f"{scope['path']} does not take {scope['method']}; /docs lists its methods.")
        return InvalidInputError(f"The request is wrong ({error.detail}); see /docs for its form.")
    return reported_as(error)
