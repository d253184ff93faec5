"""Ties a child process's life to the server's."""

import os
import sys


def exit_with_server() -> None:
    """The server holds our stdin open and writes no more. In a thread, this works even while we are stuck."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
