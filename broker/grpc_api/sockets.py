"""Closes the connection of a gRPC client that has stopped reading.

gRPC's asyncio server has no call for this. A reply that flow control holds back stays in memory even after the handler
has aborted or ended, until the client reads, cancels or disconnects. So the socket is found among the process's files
and shut down, which gRPC takes for a lost connection. Clients see UNAVAILABLE, and connect again.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import stat
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import unquote

_Endpoint = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


def shut_down(peers: Collection[str], local_port: int) -> None:
    """`peers` are as `context.peer()` gives them. This looks at every open file, so keep it off the event loop."""
    wanted = {_endpoint(*unquote(peer).partition(":")[2].rsplit(":", 1)) for peer in peers}
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # Closed meanwhile, or not connected.
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                _shut_down_if_wanted(int(name), wanted, local_port)


def _shut_down_if_wanted(descriptor: int, wanted: Collection[_Endpoint], local_port: int) -> None:
    def is_wanted(candidate: socket.socket) -> bool:
        return (
            candidate.family in (socket.AF_INET, socket.AF_INET6)
            and candidate.getsockname()[1] == local_port
            and _endpoint(*candidate.getpeername()[:2]) in wanted
        )

    borrowed = socket.socket(fileno=descriptor)
    try:
        if is_wanted(borrowed):
            # Its owner may close the descriptor at any moment, and the number be reused. A copy cannot change.
            with socket.socket(fileno=os.dup(descriptor)) as copy:
                if is_wanted(copy):
                    copy.shutdown(socket.SHUT_RDWR)
    finally:
        borrowed.detach()


def _endpoint(host: str, port: str | int) -> _Endpoint:
    address = ipaddress.ip_address(host.strip("[]").partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, int(port)
