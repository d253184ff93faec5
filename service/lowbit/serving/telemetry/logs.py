"""Log lines on stderr: JSON for collectors, or text for people. Pass ``extra={"fields": {...}}`` for more."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from lowbit.errors import LowbitError


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return msgspec.json.encode(entry).decode()


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        given, in_message = getattr(record, "fields", {}), record.args or ()
        fields = "".join(f" {name}={value!r}" for name, value in given.items() if value not in in_message)
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.message}{fields}"


def configure_logging(log_format: str) -> None:
    as_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter() if as_text else _JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("lowbit").setLevel(logging.INFO)


class ErrorLog:
    """Logs the errors of a step that is retried, but not the same error twice in a row."""

    def __init__(self, log: logging.Logger, consequence: str) -> None:
        self._log = log
        self._consequence = consequence
        self._last = ""

    @contextlib.contextmanager
    def catching(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
            self._last = ""
        except kind as error:
            if str(error) != self._last:
                bug = None if isinstance(error, LowbitError) else error
                self._log.warning("%s: %s", self._consequence, error, exc_info=bug)
            self._last = str(error)
