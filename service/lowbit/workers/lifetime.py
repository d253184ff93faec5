"""Ties a child process's life to the server's."""

import contextlib
import os


def exit_with_server() -> None:
    """Exits when stdin closes, which means that the server has died. Run it in a thread."""
    with contextlib.suppress(ConnectionError):
        os.read(0, 1)
    os._exit(0)
