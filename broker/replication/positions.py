"""What a leader remembers of one follower: where each of its logs ends, and how much more is on the way to it.

Only what the follower reports counts as progress. `send_from` is a guess that it will take all that it was sent, so
that the next batches need not wait for a round trip. A wrong guess costs bytes and nothing else: the follower ignores
batches that do not begin where its log ends, and its next report puts the guess right.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from skidway.coordinator.metadata.image import PartitionKey
from skidway.v1 import replication_pb2 as pb

WINDOW = 8
"""The most requests that a session may have unanswered, and so the most replies that can be in flight."""


@dataclass(slots=True)
class Position:
    leader_epoch: int
    offset: int
    last_epoch: int
    saved_start: int | None
    send_from: int
    divergence: pb.Divergence | None = None


class Positions:
    def __init__(self) -> None:
        self.known: dict[PartitionKey, Position] = {}
        """A partition that is not here gets no news until the follower reports it again."""
        self._applied = 0
        self._in_flight: deque[dict[PartitionKey, int]] = deque()
        """For each reply that the follower has yet to apply, the offsets at which its batches begin."""

    @property
    def has_replies_in_flight(self) -> bool:
        return bool(self._in_flight)

    def report(self, replies_applied: int, reported: Iterable[pb.ReplicaPosition]) -> list[PartitionKey]:
        """Takes in a request, and returns the partitions that it names."""
        named = {(sent.topic_id, sent.partition): sent for sent in reported}
        while self._in_flight and self._applied < replies_applied:
            self._applied += 1
            for key in self._in_flight.popleft():
                if key not in named:  # It could not store them, and will say when it wants to try again.
                    self.known.pop(key, None)
        for key, sent in named.items():
            saved_start = sent.saved_start_offset if sent.HasField("saved_start_offset") else None
            position = self.known.get(key)
            if position is not None and self._is_on_course(key, position, sent):
                position.offset, position.last_epoch, position.saved_start = sent.offset, sent.last_epoch, saved_start
                continue
            self.known[key] = Position(sent.leader_epoch, sent.offset, sent.last_epoch, saved_start, sent.offset)
            for starts in self._in_flight:
                starts.pop(key, None)
        return list(named)

    def begin_reply(self) -> None:
        self._in_flight.append({})

    def note_batches(self, key: PartitionKey, position: Position, next_offset: int) -> None:
        """The reply that is being made carries the batches from `send_from` to `next_offset`."""
        self._in_flight[-1][key] = position.send_from
        position.send_from = next_offset

    def _is_on_course(self, key: PartitionKey, position: Position, sent: pb.ReplicaPosition) -> bool:
        """Whether the next batches to reach the follower begin where it says that its log ends."""
        if position.leader_epoch != sent.leader_epoch:
            return False
        for starts in self._in_flight:
            if key in starts:
                return starts[key] == sent.offset
        return position.send_from == sent.offset
