"""What a connection remembers of a share consumer. It ends with the connection, and the client then begins again.

None of it is a promise: the leases are the queue's, and are found by the member's id through any broker.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from skidway.broker.kafka_api.errors import Error, Refusal

OPEN, CLOSE = 0, -1

_MAX_INT32 = 2**31 - 1

Place = tuple[bytes, int]
"""A topic's id and a partition's number."""


def refuse_preview(version: int) -> None:
    if not version:
        raise Refusal(
            Error.UNSUPPORTED_VERSION, "version 0 was Kafka 4.0's preview of share groups: upgrade the client"
        )


@dataclass(slots=True)
class ShareMember:
    """For its heartbeats, which leave out what has not changed."""

    identity: tuple[str, str]
    """The group's id and the member's."""
    topics: list[str]
    assigned: dict[str, int] | None = None
    """As it was last told: the number of partitions, by topic id."""


@dataclass(slots=True)
class ShareSession:
    """For its fetches and acknowledgements, which name only the partitions that have changed."""

    identity: tuple[str, str] | None = None
    partitions: dict[Place, None] = field(default_factory=dict)
    lease_ms: int = 30_000
    """That of the last lease."""
    _next_epoch: int = 0

    def open(self, identity: tuple[str, str]) -> None:
        self.identity, self.partitions, self._next_epoch = identity, {}, 1

    def advance(self, identity: tuple[str, str], epoch: int) -> None:
        if identity != self.identity and epoch != OPEN:
            raise Refusal(Error.SHARE_SESSION_NOT_FOUND, "this connection has no share session of that member")
        if epoch == CLOSE:
            self.identity = None
        elif epoch == OPEN or epoch != self._next_epoch:
            raise Refusal(Error.INVALID_SHARE_SESSION_EPOCH, f"the share session's next epoch is {self._next_epoch}")
        self._next_epoch = self._next_epoch % _MAX_INT32 + 1
