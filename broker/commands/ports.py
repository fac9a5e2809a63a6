"""Whether a port can be listened on. gRPC does not say why it cannot, so this finds out before it tries."""

from __future__ import annotations

import errno
import socket
from typing import Any

from skidway.broker.config import Address, NodeError

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CONNECT_SECONDS = 1.0


def check_port(address: Address, flag: str) -> None:
    try:
        family, _, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        # A plain bind also fails for the closed connections of an earlier run, which SO_REUSEADDR overlooks. On macOS
        # it overlooks a listener too, if one of the two addresses is a wildcard, and we would take its clients.
        is_free = _binds(family, target, reuse=False) or (
            _binds(family, target, reuse=True) and not _answers(family, target)
        )
    except OSError as error:
        raise NodeError(
            f"cannot listen on {address}: {error.strerror}. Give {flag} an address of this machine"
        ) from None
    if not is_free:
        raise NodeError(f"{address} is in use: stop what listens there, or choose another {flag}")


def _binds(family: int, target: tuple[Any, ...], *, reuse: bool) -> bool:
    with socket.socket(family) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        try:
            trial.bind(target)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
    return True


def _answers(family: int, target: tuple[Any, ...]) -> bool:
    host, *rest = target
    with socket.socket(family) as trial:
        trial.settimeout(_CONNECT_SECONDS)
        return trial.connect_ex((_LOOPBACK.get(host, host), *rest)) == 0
