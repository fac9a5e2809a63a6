"""The replies of one subscription: numbered, written in order, and remembered until they are acknowledged."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from skidway.broker.node.waiting import Signal
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault


class _Unacknowledged(NamedTuple):
    sequence: int
    counted: bool
    on_ack: Callable[[], None] | None


class Outbox:
    def __init__(self, window: int, changed: Signal, now: Callable[[], float]) -> None:
        self._window = window
        self._changed = changed
        self._now = now
        self._unwritten: deque[pb.SubscribeResponse] = deque()
        self._unacknowledged: deque[_Unacknowledged] = deque()
        self._written = 0
        self._waiting_since = 0.0
        self.sequence = 0
        self.in_flight = 0
        """The replies with records, or in place of records, that the client has not finished with."""

    @property
    def has_room(self) -> bool:
        """A client that does not read gets one reply queued, not its whole window."""
        return self.in_flight < self._window and not self._unwritten

    def put(self, reply: pb.SubscribeResponse, on_ack: Callable[[], None] | None = None) -> None:
        if not self._unacknowledged:
            self._waiting_since = self._now()
        self.sequence += 1
        reply.sequence = self.sequence
        counted = reply.WhichOneof("event") in ("delivery", "skipped")
        self.in_flight += counted
        self._unwritten.append(reply)
        self._unacknowledged.append(_Unacknowledged(self.sequence, counted, on_ack))
        self._changed.notify()

    def acknowledge(self, sequence: int) -> None:
        if not 0 <= sequence <= self._written:
            raise Fault(
                Code.INVALID_ARGUMENT,
                f"the ack is {sequence}, but the last reply sent was {self._written}: send back a reply's sequence",
            )
        while self._unacknowledged and self._unacknowledged[0].sequence <= sequence:
            _, counted, on_ack = self._unacknowledged.popleft()
            self.in_flight -= counted
            self._waiting_since = self._now()
            if on_ack is not None:
                on_ack()
        self._changed.notify()

    async def write_all(self, write: Callable[[pb.SubscribeResponse], Awaitable[None]], *, no_acks: bool) -> None:
        while await self._changed.until(lambda: self._unwritten, math.inf):
            reply = self._unwritten.popleft()
            self._written = reply.sequence
            self._changed.notify()
            await write(reply)
            if no_acks:
                self.acknowledge(reply.sequence)
            del reply  # It may be long until the next.

    def silence(self) -> float:
        """For how many seconds the client has owed an acknowledgement and sent none."""
        return self._now() - self._waiting_since if self._unacknowledged else 0.0
