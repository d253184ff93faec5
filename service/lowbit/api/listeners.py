"""Opens the server's listening sockets, on IPv4, IPv6 or both."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from typing import Any

from lowbit.errors import InvalidInputError

_EVERY_ADDRESS = "::"
_NOT_ON_THIS_MACHINE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


@contextlib.contextmanager
def listen(host: str, port: int, flag: str = "--port") -> Iterator[list[socket.socket]]:
    """A socket for each of the host's addresses that this machine has, all on one port. IPv4 comes first."""
    with contextlib.ExitStack() as stack:
        listeners: list[socket.socket] = []
        try:
            addresses = _addresses(host)
            for family, (address, _, *scope) in addresses:
                try:
                    listener = socket.create_server((address, port, *scope), family=family)
                except OSError as error:
                    if error.errno not in _NOT_ON_THIS_MACHINE:
                        raise
                    absence = error
                else:
                    listeners.append(stack.enter_context(listener))
                    port = listener.getsockname()[1]
            if not listeners:
                raise absence
        except (OSError, TypeError, UnicodeError) as error:
            raise InvalidInputError(
                f"Cannot listen on {host} port {port} ({error}); choose another --host or {flag}."
            ) from error
        yield listeners


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _addresses(host: str) -> list[tuple[socket.AddressFamily, tuple[Any, ...]]]:
    name = None if host in (_EVERY_ADDRESS, "") else host
    found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    return sorted({(family, address) for family, *_, address in found})
