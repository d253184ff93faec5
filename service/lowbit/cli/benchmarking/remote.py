"""The HTTP client of ``lowbit bench``. A fuller one would cost more than the requests that it times."""

import http.client
import ssl
import urllib.parse
from contextlib import closing
from typing import Any

import orjson

from lowbit.errors import InvalidInputError, LowbitError

_TIMEOUT_SECONDS = 120


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
        except ValueError as error:
            raise InvalidInputError(f"{url} is not an address ({error}).") from error
        if not parts.hostname:
            raise InvalidInputError(f"{url} names no host; write it as http://localhost:8000.")
        self.host, self._secure = parts.netloc, parts.scheme == "https"
        self._prefix, marker, model = parts.path.rstrip("/").removesuffix("/infer").partition("/v2/models/")
        self._prefix = self._prefix.removesuffix("/v2")
        self.model_path = urllib.parse.quote(marker + model, safe="/%")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def connection(self) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        try:
            return kind(self.host, timeout=_TIMEOUT_SECONDS)
        except http.client.InvalidURL as error:
            raise InvalidInputError(f"{self.host!r} is not a host and port ({error}).") from error

    def send(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        path: str,
        body: bytes,
        headers: dict[str, str],
    ) -> bytes:
        try:
            connection.request(method, self._prefix + path, body, self._headers | headers)
            reply = connection.getresponse()
            content = reply.read()
        except ssl.SSLCertVerificationError as error:
            raise LowbitError(
                f"The certificate of {self.host} is not trusted ({error.verify_message}); use the name in it,"
                " and put a private CA's file in SSL_CERT_FILE."
            ) from error
        except (OSError, http.client.HTTPException) as error:
            raise LowbitError(f"Cannot reach {self.host} ({error}); is the server running?") from error
        if reply.status != http.client.OK:
            raise LowbitError(
                f"{self.host} answered {reply.status}: {content[:500].decode(errors='replace')}"
            )
        return content

    def ask(self, method: str, path: str) -> Any:
        with closing(self.connection()) as connection:
            return orjson.loads(self.send(connection, method, path, b"", {}))
