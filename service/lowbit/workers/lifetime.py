"""Ties a child process's life to the server's, and bounds its memory."""

import os
import resource
import sys


def exit_with_server() -> None:
    """Exits when stdin closes, which means that the server has died. Run it in a thread."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def limit_memory(max_bytes: int | None) -> None:
    """Limits private writable memory, which does not include the shared, mapped weights."""
    if max_bytes is not None:
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
