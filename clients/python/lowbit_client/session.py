"""Gets a request answered: by which replica, how often it is tried, and how long it may take.

Every request that the SDK makes is safe to send twice, since those that create jobs carry a key.
"""

import contextlib
import email.utils
import functools
import math
import random
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO
from urllib.parse import quote

import httpx2

from lowbit_client.errors import (
    DeadlineError,
    InvalidInputError,
    LowbitError,
    ServerError,
    UnreachableError,
    describe_stranger,
    read_error,
)
from lowbit_client.operation import Send, Sleep, Steps

_CONNECT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0
_WRONG_URL_SECONDS = 3.0  # how long to try when no server has ever answered this client
_GRACE_SECONDS = 0.5  # for a reply that the server sends just as the deadline passes


@dataclass
class Call:
    method: str
    path: str
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    content: bytes | httpx2.SyncByteStream | None = None
    """A stream must be asynchronous as well, and start again each time that it is read."""
    files: Mapping[str, Any] | None = None
    sink: BinaryIO | None = None
    deadline: float = math.inf
    """On the monotonic clock."""
    extra_seconds: float = 0.0
    """How long the server may rightly take, beyond the client's timeout."""
    retry: bool = True
    """If false, each replica is asked once."""
    maybe_done: bool = False
    """Set when an attempt may have taken effect although its reply was lost."""


class Session:
    def __init__(
        self, urls: str | Sequence[str], api_key: str | None, timeout: float, retry_seconds: float
    ) -> None:
        self._urls = [_base_url(url) for url in (urls if isinstance(urls, list | tuple) else [urls])]
        if not self._urls:
            raise InvalidInputError("The list of URLs is empty; pass one such as http://localhost:8000.")
        if api_key and not re.fullmatch(r"[!-~]+", api_key.strip()):
            raise InvalidInputError("api_key must be printable ASCII without spaces.")
        if not (timeout > 0 and retry_seconds >= 0):
            raise InvalidInputError("timeout must be above 0 seconds, and retry_seconds at least 0.")
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._timeout_seconds, self._retry_seconds = timeout, retry_seconds
        self._current = 0
        self._ever_connected = False

    def json(self, call: Call, having: str | None = None) -> Steps[Any]:
        return read_json((yield from self.send(call)), having)

    def send(self, call: Call) -> Steps[httpx2.Response]:
        """Stays with one replica until it fails, and pauses only when all have been tried."""
        first_failure = None
        replica = self._current
        asked_seconds = 0.0
        attempt = 0
        while True:
            attempt += 1
            if call.sink:
                call.sink.seek(0)
                call.sink.truncate()
            try:
                build = functools.partial(self._build, call, self._urls[replica])
                response: httpx2.Response = yield Send(build, call.sink)
            except httpx2.RequestError as cause:
                error = self._explain(call, self._urls[replica], cause)
            else:
                self._ever_connected = True
                if response.is_success:
                    return response
                error = read_error(response)
                from_proxy = error.code is None and response.status_code in (500, 502, 503, 504)
                if not (from_proxy or response.status_code in (429, 503)):
                    raise error
                call.maybe_done |= from_proxy
                asked_seconds = max(asked_seconds, _retry_after_seconds(response))

            replica = self._current = (replica + 1) % len(self._urls)
            now = time.monotonic()
            first_failure = first_failure or now
            rounds, untried = divmod(attempt, len(self._urls))
            backoff = min(_FIRST_PAUSE_SECONDS * 2 ** min(rounds, 16), _LONGEST_PAUSE_SECONDS)
            pause = 0.0 if untried else asked_seconds + backoff * random.uniform(0.5, 1)
            if now + pause >= call.deadline:
                raise DeadlineError(f"The timeout leaves no time to try again. {error}") from error
            if not untried:
                if now + pause >= first_failure + self._patience_seconds(call):
                    raise error
                yield Sleep(pause)
                asked_seconds = 0.0

    def _patience_seconds(self, call: Call) -> float:
        if not call.retry:
            return 0.0
        return self._retry_seconds if self._ever_connected else min(self._retry_seconds, _WRONG_URL_SECONDS)

    def _build(self, call: Call, url: str, http: httpx2.Client | httpx2.AsyncClient) -> httpx2.Request:
        left_seconds = max(call.deadline - time.monotonic(), 0) + _GRACE_SECONDS
        seconds = min(self._timeout_seconds + call.extra_seconds, left_seconds)
        request = http.build_request(
            call.method,
            url + call.path,
            params={name: value for name, value in call.query.items() if value is not None},
            headers={**self._headers, **call.headers},
            content=call.content if isinstance(call.content, bytes) else None,
            files=call.files,
            timeout=httpx2.Timeout(
                seconds if math.isfinite(seconds) else None, connect=min(seconds, _CONNECT_SECONDS)
            ),
        )
        if isinstance(call.content, httpx2.SyncByteStream):
            request.stream = call.content
        return request

    def _explain(self, call: Call, url: str, cause: httpx2.RequestError) -> LowbitError:
        if not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            self._ever_connected = call.maybe_done = True
        advice = "check the URL, and that the server is running"
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            advice = "use the name in the server's certificate, and put a private CA's file in SSL_CERT_FILE"
        error = UnreachableError(
            f"No answer from {httpx2.URL(url).copy_with(userinfo=b'')} ({type(cause).__name__}: {cause});"
            f" {advice}."
        )
        error.__cause__ = cause
        return error


def read_json(response: httpx2.Response, having: str | None = None) -> Any:
    """``having`` is a field without which the reply cannot be lowbit's."""
    with contextlib.suppress(ValueError):
        reply = response.json()
        if having is None or (isinstance(reply, dict) and having in reply):
            return reply
    raise ServerError(describe_stranger(response))


def deadline_in(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise InvalidInputError(f"timeout is {timeout!r}; pass seconds, or None for no limit.")
    return math.inf if timeout is None else time.monotonic() + timeout


def segment(text: str | int, allow_slash: bool = False) -> str:
    """Escapes one part of a path. The server reads an escaped slash as a real one, so that is refused."""
    if text == "" or ("/" in str(text) and not allow_slash):
        raise InvalidInputError(f"{text!r} cannot be a name; give one that is not empty and has no '/'.")
    escaped = quote(str(text), safe="", errors="backslashreplace")
    return escaped if escaped.strip(".") else escaped.replace(".", "%2E")


def _base_url(given: object) -> str:
    url = str(given or "").strip()
    problem = InvalidInputError("The URL is wrong; write it as http://HOST:PORT or https://HOST/PREFIX.")
    try:
        parsed = httpx2.URL(url if "://" in url else f"http://{url}")
    except httpx2.InvalidURL as error:
        raise problem from error
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query or parsed.fragment:
        raise problem
    return str(parsed).rstrip("/")


def _retry_after_seconds(response: httpx2.Response) -> float:
    text = response.headers.get("retry-after", "0")
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
        return float(text)
    try:
        date = email.utils.parsedate_tz(text)
        return 0.0 if date is None else max(email.utils.mktime_tz(date) - time.time(), 0.0)
    except (ValueError, OverflowError):
        return 0.0
