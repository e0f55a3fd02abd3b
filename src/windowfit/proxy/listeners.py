"""Creates the listening sockets of the workers."""

import errno
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from windowfit.errors import InvalidSetting

LISTEN_BACKLOG = 1024
_UNCONFIGURED_ADDRESS_ERRORS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def create_listeners(host: str, port: int, worker_count: int) -> list[list[socket.socket]]:
    """Return each worker's sockets, one for each address of `host`. Raise `InvalidSetting` if one cannot be bound."""
    try:
        listeners = _bind_addresses(host, port, reuse_port=False)
        if worker_count == 1 or sys.platform != "linux":
            return [listeners] * worker_count
        # Linux balances connections over SO_REUSEPORT sockets. The bind without it has shown that the port is free.
        port = get_port(listeners)
        for listener in listeners:
            listener.close()
        return [_bind_addresses(host, port, reuse_port=True) for _ in range(worker_count)]
    except OSError as error:
        message = f"Cannot listen on {host} port {port}: {error.strerror}. Change --port or --host."
        raise InvalidSetting(message) from None


def get_port(listeners: Sequence[socket.socket]) -> int:
    _, port, *_ = listeners[0].getsockname()
    return int(port)


def _bind_addresses(host: str, port: int, *, reuse_port: bool) -> list[socket.socket]:
    """Skip an address that is not configured, such as the `::1` of `localhost` without IPv6, unless it is the last."""
    addresses = list(dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)))
    listeners: list[socket.socket] = []
    with ExitStack() as stack:
        for index, (family, _, _, _, (ip_address, _, *scope)) in enumerate(addresses):
            address = (ip_address, get_port(listeners) if listeners else port, *scope)
            try:
                listener = socket.create_server(address, family=family, backlog=LISTEN_BACKLOG, reuse_port=reuse_port)
            except OSError as error:
                if error.errno in _UNCONFIGURED_ADDRESS_ERRORS and (listeners or index < len(addresses) - 1):
                    continue
                raise
            listeners.append(stack.enter_context(listener))
        stack.pop_all()
    return listeners
