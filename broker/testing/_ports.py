"""Free ports that stay free while their broker is down."""

from __future__ import annotations

import random
import socket

# Below the range from which the kernel picks the ports of outgoing connections.
_PORTS = range(15_000, 32_000)


def reserve_port() -> socket.socket:
    """A UDP socket whose port number is free for TCP. While it is open, no other `Cluster` takes that number."""
    for port in random.SystemRandom().sample(_PORTS, 1000):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as trial:
                trial.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
        else:
            return reservation
    raise RuntimeError(f"found no free port from {_PORTS[0]} to {_PORTS[-1]} on 127.0.0.1")
