"""Notices when clients cannot use the address that they are sent to.

A Kafka client reaches a broker once through any address, and from then on only through the advertised one. If that is
wrong the client just times out, so the broker's log must name the address and the setting. Each warning comes once.
"""

from __future__ import annotations

import structlog

from skidway.broker.config import parse_address
from skidway.wire.hosts import is_loopback

PATIENCE_SECONDS = 10.0

_REMEDY = "set --kafka-advertise to a HOST:PORT at which clients can reach this broker"

log = structlog.get_logger()


class Advertised:
    def __init__(self, address: str) -> None:
        self.was_reached = False
        """Set by each request that a client sends only to a leader or a coordinator."""
        self._address = address
        self._check_peers = is_loopback(parse_address(address).host)
        self._first_sent: tuple[float, str] | None = None

    def given_to(self, host: str) -> None:
        if self._check_peers and not is_loopback(host):
            self._check_peers = False
            log.warning(
                f"a Kafka client on another host was sent to a loopback address: unless a port is mapped, {_REMEDY}",
                advertised=self._address,
                client=host,
            )

    def expect(self, host: str, now: float) -> None:
        """The client was told that this broker has what it asked for."""
        self._first_sent = self._first_sent or (now, host)

    def review(self, now: float) -> None:
        if not self.was_reached and self._first_sent and now >= self._first_sent[0] + PATIENCE_SECONDS:
            self.was_reached = True
            log.warning(
                f"Kafka clients were sent to this broker, and none has come: if they cannot connect, {_REMEDY}",
                advertised=self._address,
                client=self._first_sent[1],
            )
