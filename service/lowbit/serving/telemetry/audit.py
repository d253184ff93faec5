"""The log line that each change to a served model leaves: what changed, and at whose request."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar

_log = logging.getLogger(__name__)

requester: ContextVar[Mapping[str, object]] = ContextVar("requester")
"""Log fields that name the request or job that the present task works for."""


def log_change(event: str, message: str, model_name: str, version: int | None, **details: object) -> None:
    fields = {"event": event, "model": model_name, "version": version, **details, **requester.get({})}
    _log.info("%s", message, extra={"fields": fields})
