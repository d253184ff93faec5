"""Ties a child process's life to the server's, and bounds its memory."""

import os
import resource
import sys


def exit_with_server() -> None:
    """The server holds our stdin open and writes no more. In a thread, this works even while we are stuck."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def limit_memory(max_bytes: int | None) -> None:
    """This counts private writable memory, and so leaves out shared, mapped weights."""
    if max_bytes is not None:
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
