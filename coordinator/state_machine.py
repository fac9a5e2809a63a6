"""The contract of a state machine that is kept in one partition of a compacted topic. Each such copy is a shard.

A shard is pure. Its runtime calls `replay` for the last stored record of each key, then `start`, and then feeds it
events, which are the shard's own methods. State changes at once, ahead of the log. So after each event the runtime
`take`s the records, appends them in order, and holds every reply, refusals too, until all records so far are
replicated. If a write fails, the shard is ahead of the log for good: the runtime throws it away and replays a new one.

The records of one event may be split over several batches, so every prefix of them must be a safe state to recover.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

PROBE_INTERVAL = 1.0
"""Every answer rests on a write that began at most this many seconds before the question arrived.

That bounds how long a leader can go on answering after it was replaced without knowing it.
"""


class StateRecord(NamedTuple):
    key: bytes
    value: bytes | None


class Notice(NamedTuple):
    """A line for the broker's log."""

    event: str
    fields: Mapping[str, object]


class Effects(Protocol):
    """What the events since the last `take` ask of the runtime."""

    @property
    def records(self) -> Sequence[StateRecord]: ...

    @property
    def changed(self) -> Sequence[Hashable]:
        """Keys, of the shard's own choosing, whose waiting calls should look again."""

    def notices(self) -> Iterable[Notice]: ...


class StateMachine(Protocol):
    def replay(self, record: StateRecord) -> None:
        """Raises a `Fault` for a record that this release cannot read."""

    def take(self) -> Effects: ...

    def next_deadline(self) -> float | None:
        """When to call `expire`. Only an event that reports a changed key may bring it forward."""

    def expire(self, now: float) -> None: ...
