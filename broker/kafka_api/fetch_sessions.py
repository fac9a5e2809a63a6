"""Fetch sessions (KIP-227): a consumer names its partitions once, and from then on both sides send only what changed.

A session belongs to its connection and ends with it, so no other client can use or evict it. It is only a cache: a
client that is refused one, or loses one, sends full fetches. Together they keep to a share of the memory budget.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.operations import MemoryBudget, Pacer, paced_map
from skidway.wire.kafka.reading import MAX_ITEMS

if TYPE_CHECKING:
    from skidway.wire.kafka.messages.fetch import FetchPartition, FetchRequest

FIRST_WITH_IDS = 13

_OPEN, _CLOSE = 0, -1
_MAX_INT32 = 2**31 - 1
_PARTITION_BYTES = 1024  # About what a partition takes in a session, and in the fetch that is made of it.
_Key = tuple[str, bytes, int]


@dataclass(slots=True)
class Wanted:
    """A partition of a fetch. It has a name or an id, as its request's version does."""

    topic: str
    topic_id: bytes
    asked: FetchPartition
    reported: tuple[int, int, int] | None = None
    """The high watermark, the last stable offset and the log start offset that the client was last told."""

    @property
    def key(self) -> _Key:
        return self.topic, self.topic_id, self.asked.partition


class FetchSessions:
    """What the sessions of all connections share."""

    def __init__(self, memory: MemoryBudget) -> None:
        self._held = memory.requests.reserve()
        self._limit_bytes = memory.requests.limit_bytes // 8
        self._last_id = 0

    def new_id(self) -> int:
        self._last_id = self._last_id % _MAX_INT32 + 1
        return self._last_id

    def resize(self, change: int) -> bool:
        """False, and no change, if there is no room."""
        if self._held.size + change > self._limit_bytes:
            return False
        self._held.resize(self._held.size + change)
        return True


class FetchSession:
    """That of one connection. While `id` is 0 there is none."""

    def __init__(self, shared: FetchSessions) -> None:
        self.id = 0
        self._shared = shared
        self._next_epoch = 0
        self._has_ids = False
        self._partitions: dict[_Key, Wanted] = {}
        self._size = 0

    async def apply(self, request: FetchRequest, version: int) -> list[Wanted]:
        """The partitions to read, in order. Raises `Refusal` if the client must start again with a full fetch."""
        asked = ((topic.topic, topic.topic_id, each) for topic in request.topics for each in topic.partitions)
        named = await paced_map(lambda fields: Wanted(*fields), asked)
        if request.session_epoch not in (_OPEN, _CLOSE):
            self._advance(request, version)
            if not await self._update(named, request):
                raise Refusal(Error.FETCH_SESSION_ID_NOT_FOUND, "there is no room for the session to grow")
            return list(self._partitions.values())
        self.close()
        if request.session_epoch == _OPEN and await self._update(named, request):
            self.id, self._next_epoch, self._has_ids = self._shared.new_id(), 1, version >= FIRST_WITH_IDS
            return list(self._partitions.values())
        return named

    def move_to_end(self, wanted: Wanted) -> None:
        """For one that had records, so that a busy partition cannot fill every reply and starve the others."""
        if self.id:
            self._partitions[wanted.key] = self._partitions.pop(wanted.key)

    def close(self) -> None:
        if self._size:
            self._shared.resize(-self._size)
        self.id = self._size = 0
        self._partitions.clear()

    def _advance(self, request: FetchRequest, version: int) -> None:
        if not self.id or request.session_id != self.id:
            raise Refusal(Error.FETCH_SESSION_ID_NOT_FOUND, "this connection has no such session")
        if request.session_epoch != self._next_epoch:
            raise Refusal(Error.INVALID_FETCH_SESSION_EPOCH, f"the session's next epoch is {self._next_epoch}")
        if self._has_ids != (version >= FIRST_WITH_IDS):
            raise Refusal(Error.FETCH_SESSION_TOPIC_ID_ERROR, "a session names its topics in one way only")
        self._next_epoch = self._next_epoch % _MAX_INT32 + 1

    async def _update(self, named: Sequence[Wanted], request: FetchRequest) -> bool:
        """False if that makes it too large, which closes it."""
        partitions, growth, pacer = self._partitions, 0, Pacer()
        for wanted in named:
            if pacer.spend():
                await pacer.give_way()
            known = partitions.setdefault(wanted.key, wanted)
            known.asked = wanted.asked
            growth += _size_of(wanted) if known is wanted else 0
        for topic in request.forgotten_topics_data if self.id else ():
            for index in topic.partitions:
                if (forgotten := partitions.pop((topic.topic, topic.topic_id, index), None)) is not None:
                    growth -= _size_of(forgotten)
        if len(partitions) > MAX_ITEMS or (growth and not self._shared.resize(growth)):
            self.close()
            return False
        self._size += growth
        return True


def _size_of(wanted: Wanted) -> int:
    return _PARTITION_BYTES + 4 * len(wanted.topic)
