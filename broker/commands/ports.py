"""Whether a port can be listened on. gRPC does not say why it cannot, so this finds out before it tries."""

from __future__ import annotations

import errno
import socket

from skidway.broker.config import Address, NodeError


def check_port(address: Address, flag: str) -> None:
    try:
        family, kind, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(target)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise NodeError(f"{address} is in use: stop what listens there, or choose another {flag}") from None
        raise NodeError(
            f"cannot listen on {address}: {error.strerror}. Give {flag} an address of this machine"
        ) from None
