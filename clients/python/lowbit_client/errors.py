"""The errors that the SDK raises. A message names the cause and the fix."""

import httpx2

_QUOTED_CHARACTERS = 200


class LowbitError(Exception):
    """Base class of every error that the SDK raises on purpose."""

    code: str | None = None
    """The server's stable name for the kind of error; None if something else answered."""
    status: int | None = None
    """The HTTP status; None if the error arose in the client."""
    request_id: str | None = None
    """The request's id in the server's log."""


class InvalidInputError(LowbitError, ValueError):
    """An argument, tensor, model or bundle is wrong."""

    code = "invalid_input"


class AccessError(LowbitError):
    """The key is missing, wrong or of the wrong role."""


class NotFoundError(LowbitError):
    """There is no such model, version, variable or job."""


class ConflictError(LowbitError):
    """The request does not fit the present state."""


class JobCancelledError(ConflictError):
    """The job was cancelled, and so has no result."""

    code = "job_cancelled"


class TooLargeError(LowbitError):
    """The request or its result is over one of the server's limits."""


class OverloadedError(LowbitError):
    """The server's queue stayed full through every retry."""


class NotReadyError(LowbitError):
    """The server or the model stayed unavailable through every retry."""


class DeadlineError(LowbitError, TimeoutError):
    """A deadline passed, on the server or in the client."""

    code = "deadline_exceeded"


class UnreachableError(LowbitError, ConnectionError):
    """No server answered, through every retry."""

    code = "unreachable"


class ServerError(LowbitError):
    """The server, or a proxy before it, failed or gave an answer that makes no sense."""


_KINDS: dict[int, type[LowbitError]] = {
    400: InvalidInputError,
    401: AccessError,
    403: AccessError,
    404: NotFoundError,
    408: DeadlineError,
    409: ConflictError,
    413: TooLargeError,
    429: OverloadedError,
    503: NotReadyError,
    504: DeadlineError,
}


def make_error(message: str, status: int, code: str | None) -> LowbitError:
    error = (JobCancelledError if code == JobCancelledError.code else _KINDS.get(status, ServerError))(
        message
    )
    error.status, error.code = status, code
    return error


def read_error(response: httpx2.Response) -> LowbitError:
    try:
        body = response.json()
        if isinstance(body["error"], dict):  # OpenAI's form
            body = {"error": body["error"]["message"], "code": body["error"]["code"]}
        error = make_error(str(body["error"]), response.status_code, str(body["code"]))
    except (ValueError, KeyError, TypeError):
        error = make_error(describe_stranger(response), response.status_code, None)
    error.request_id = response.headers.get("x-request-id")
    return error


def describe_stranger(response: httpx2.Response) -> str:
    url = response.url.copy_with(userinfo=b"")
    return (
        f"{url} answered {response.status_code} {response.text[:_QUOTED_CHARACTERS]!r}, which is not lowbit's"
        " form; check the URL and any proxy."
    )
