"""The date and time as this node believes them: its own wall clock, checked against those of the other brokers.

Heartbeats carry wall clock readings. Each is moved forward on this node's steady clock, so a jump of the wall clock
shows at the very next reading, before anything is decided by it. While most clocks are right, nothing expires early.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from statistics import median

from skidway.coordinator.controller.sessions import SESSION_TIMEOUT
from skidway.internal.v1 import peer_pb2 as pb

MAX_SKEW_MS = 30_000
"""A clock that is further than this from the cluster's counts as wrong."""
_TOLERANCE_MS = 5000
"""Within this, a difference may be no more than the time that a heartbeat took."""
_DOUBT_SECONDS = 3600.0
"""How long a jump that too few brokers can confirm is kept from making anything expire."""


class Clock:
    """A clock is kept as its offset: its reading less that of this node's steady clock, in milliseconds."""

    def __init__(
        self, node_id: int, now: Callable[[], float], wall_ms: Callable[[], int], members: Callable[[], Collection[int]]
    ) -> None:
        """`members` gives the nodes of which a majority must be heard before anything expires."""
        self.own_ms = wall_ms
        self._node_id = node_id
        self._now = now
        self._members = members
        self._peers: dict[int, tuple[float, float | None]] = {}
        """Until when each peer's last heartbeat counts, and its offset. The first release sends no reading."""
        self._believed = self._own_offset()
        self._latest = self._believed
        """The latest offset that may be right. It differs only while too few clocks are heard to outvote one."""
        self._at_start = self._believed
        self._jumped_at: float | None = None

    def record(self, node: int, status: pb.Status) -> None:
        # The echo is a moment before the peer read its clock, so it limits how long the heartbeat was on its way.
        now, echo = self._now(), status.echoes.get(self._node_id, -math.inf)
        if now - SESSION_TIMEOUT <= echo <= now:
            self._peers[node] = (now + SESSION_TIMEOUT, status.wall_ms - now * 1000 if status.wall_ms else None)
            self._vote(self._own_offset())

    def now_ms(self) -> int:
        """The most likely time. It is this node's own clock unless the others outvote it."""
        own_ms = self.own_ms()
        own = own_ms - self._now() * 1000
        # This runs for every batch, and a clock that has not jumped since a vote found it right needs no other.
        if abs(own - self._believed) <= _TOLERANCE_MS:
            return own_ms
        error = own - self._vote(own)[0]
        return own_ms if abs(error) <= _TOLERANCE_MS else own_ms - round(error)

    def latest_ms(self) -> int:
        """For dating what is stored, where a time too late only keeps it longer."""
        now_ms = self.now_ms()
        latest_ms = round(self._now() * 1000 + self._latest)
        return latest_ms if latest_ms > now_ms + _TOLERANCE_MS else now_ms

    def skew_ms(self) -> int:
        """How far this node's clock is ahead of the cluster's. Call it a few times a second."""
        own = self._own_offset()
        return round(own - self._vote(own)[0])

    def expiry_ms(self) -> int:
        """For deleting by age: a time that has surely come, or 0 if none can be trusted."""
        own = self._own_offset()
        agreed, earliest = self._vote(own)
        members = {self._node_id, *self._members()}
        heard = members & {self._node_id, *self._heard()}
        if abs(own - agreed) > MAX_SKEW_MS or 2 * len(heard) <= len(members):
            return 0
        return round(self._now() * 1000 + earliest)

    def started_behind(self) -> bool:
        """Whether the clock may have been far behind when this process started."""
        return self._latest - self._at_start > MAX_SKEW_MS

    def _own_offset(self) -> float:
        return self.own_ms() - self._now() * 1000

    def _heard(self) -> dict[int, float | None]:
        now = self._now()
        return {node: offset for node, (until, offset) in self._peers.items() if now <= until}

    def _vote(self, own: float) -> tuple[float, float]:
        """The offset that is most likely right, and the earliest that may be."""
        offsets = [own, *(offset for offset in self._heard().values() if offset is not None)]
        if len(offsets) >= 3:
            offsets.sort()
            low, high = offsets[(len(offsets) - 1) // 2], offsets[len(offsets) // 2]
            self._believed, self._jumped_at = min(max(own, low), high), None
            self._latest = high
            return self._believed, min(own, low)
        # Too few for a majority. If this clock has jumped, the time that it showed before gets a vote.
        if abs(own - self._believed) > _TOLERANCE_MS:
            self._jumped_at = self._now() if self._jumped_at is None else self._jumped_at
            if self._now() - self._jumped_at < _DOUBT_SECONDS:
                agreed = median([*offsets, self._believed]) if len(offsets) == 2 else own
                self._latest = max(*offsets, self._believed)
                return agreed, min(*offsets, self._believed)
        self._believed, self._latest, self._jumped_at = own, max(offsets), None
        return own, min(offsets)
