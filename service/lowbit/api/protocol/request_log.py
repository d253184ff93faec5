"""A request's id and its line in the log, and the error that its caller is told."""

import itertools
import logging
import re
import secrets
from typing import Any

from lowbit.errors import LowbitError
from lowbit.serving.errors import InternalError

_log = logging.getLogger(__name__)

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_MAX_MESSAGE_CHARACTERS = 2000


class RequestIds:
    def __init__(self) -> None:
        self._prefix = secrets.token_hex(6).encode()
        self._numbers = itertools.count(1)

    def choose(self, offered: bytes | None) -> bytes:
        """The caller's own id if it is usable, or else a new one."""
        if offered is not None and _USABLE_ID.fullmatch(offered):
            return offered
        return b"%b-%x" % (self._prefix, next(self._numbers))


def reported_as(error: Exception) -> LowbitError:
    """The error itself, or for a bug, one that reveals nothing of it."""
    if isinstance(error, LowbitError):
        return error
    return InternalError("lowbit has a bug; please report it with the server's log for this X-Request-ID.")


def describe(error: Exception) -> str:
    """The message, cut short: it may quote a caller's own text."""
    message = str(error)
    if len(message) > _MAX_MESSAGE_CHARACTERS:
        message = f"{message[: _MAX_MESSAGE_CHARACTERS // 2]}...{message[-_MAX_MESSAGE_CHARACTERS // 2 :]}"
    return message.encode(errors="backslashreplace").decode()


def log_request(fields: dict[str, Any], seconds: float, cause: Exception | None, failed: bool) -> None:
    """``cause`` is why it did not succeed, and ``failed`` says that the server is at fault."""
    fields["duration_ms"] = round(seconds * 1e3, 3)
    error = None if cause is None else reported_as(cause)
    if error is not None:
        fields |= {"code": error.code, "error": describe(error)}
    bug = None if error is cause else cause
    _log.log(logging.ERROR if failed else logging.INFO, "Request", extra={"fields": fields}, exc_info=bug)
