"""The queues of one partition of __skidway_queues. `coordinator.state_machine` has the contract.

Its dispatcher works in rounds. It passes on the events that have gathered, calls `advance`, and stores what has changed
as one write. Timers run in `advance` and not in `expire`, so that a lease never runs out while its extension waits.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from skidway.coordinator.queues import limits, progress, records, verdicts
from skidway.coordinator.queues.backlog import Moment, TopicInfo
from skidway.coordinator.queues.budgets import Usage
from skidway.coordinator.queues.grants import Allowance, Grant
from skidway.coordinator.queues.partition import QueuePartition
from skidway.coordinator.queues.queue import Orders, Place, Queue
from skidway.coordinator.queues.timers import Timers
from skidway.coordinator.state_machine import Notice, StateRecord
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault

_IDS_PER_BLOCK = 1 << 20
_LOADED_AT_ONCE = 500
_LEFTOVERS_AT_ONCE = 1000
_QUEUES_AT_ONCE = 50


class Effects(NamedTuple):
    records: Sequence[StateRecord]
    noticed: Sequence[Notice]
    changed: Sequence[Hashable] = ()

    def notices(self) -> Iterable[Notice]:
        return self.noticed


class QueueShard:
    def __init__(self, broker: Usage) -> None:
        self.queues: dict[str, Queue] = {}
        self._broker = broker
        self._replayed = records.Replayed()
        self._topics: Mapping[str, TopicInfo] = {}
        self._next_id = self._reserved_below = self._stored_reservation = 1
        self._deleted: dict[Queue, None] = {}
        self._leftovers: list[StateRecord] = []
        self._timers = Timers[Queue]()
        self._touched: dict[Queue, None] = {}
        """They have had an event since they last advanced."""
        self._unstored: dict[Queue, None] = {}

    # The runtime's side.

    def replay(self, record: StateRecord) -> None:
        self._replayed.add(record)

    def take(self) -> Effects:
        stored: list[StateRecord] = []
        noticed: list[Notice] = []
        if self._reserved_below != self._stored_reservation:
            self._stored_reservation = self._reserved_below
            stored.append(records.ids_record(self._reserved_below))
        unstored, self._unstored = self._unstored, {}
        for queue in sorted(unstored, key=lambda queue: not queue.is_deleted):  # A new one may have taken its name.
            stored += records.changes(queue)
            noticed += queue.backlog.notices
            queue.backlog.notices = []
        stored += self._leftovers[-_LEFTOVERS_AT_ONCE:]
        del self._leftovers[-_LEFTOVERS_AT_ONCE:]
        return Effects(stored, noticed)

    def next_deadline(self) -> float | None:
        return None

    def expire(self, now: float) -> None:
        """See `advance`."""

    # The dispatcher's side.

    def load(self, topics: Mapping[str, TopicInfo], now: Moment) -> Iterator[None]:
        """Builds the queues from what was replayed, and pauses now and then. It must end before any other event."""
        replayed, self._replayed, self._topics = self._replayed, records.Replayed(), topics
        self._next_id = self._reserved_below = self._stored_reservation = max(1, replayed.reserved_below)
        by_id = {}
        for name, stored in sorted(replayed.queues.items()):
            queue = by_id[stored.id] = self._add(name, stored.id, stored.settings)
            queue.paused, queue.request_id = stored.paused, stored.request_id
            queue.dead, queue.removed = stored.dead, stored.removed
        partitions: dict[int, QueuePartition] = {}
        leftovers, work = [], 0
        for progress_id, cursor in sorted(replayed.cursors.items(), reverse=True):
            owner, info = by_id.get(cursor.queue_id), topics.get(cursor.topic)
            is_live = owner is not None and info is not None and info.id == cursor.topic_id
            if owner is None or info is None or not is_live or not _reads(owner, cursor.topic, cursor.partition):
                leftovers.append(records.tombstone(progress_id))
            else:
                partitions[progress_id] = records.load_cursor(owner, progress_id, cursor, info)
            if (work := work + 1) % _LOADED_AT_ONCE == 0:
                yield
        for progress_id, base in sorted(replayed.pages):
            value = replayed.pages.pop((progress_id, base))
            if progress_id in partitions:
                work += records.load_page(partitions[progress_id], base, value, now)
            else:
                leftovers.append(records.tombstone(progress_id, base))
            if (work := work + 1) >= _LOADED_AT_ONCE:
                work = 0
                yield
        self._leftovers = leftovers[::-1]
        for queue in self.queues.values():
            self.touch(queue).follow(topics)

    def close(self) -> None:
        """Gives the broker's budgets back."""
        for queue in (*self.queues.values(), *self._deleted):
            queue.backlog.usage.close()

    def find(self, name: str) -> Queue:
        """For looking only. Whoever changes the queue must `touch` it."""
        if (queue := self.queues.get(name)) is None:
            raise unknown_queue(name)
        return queue

    def touch(self, queue: Queue) -> Queue:
        if not queue.is_deleted or queue in self._deleted:
            self._touched[queue] = self._unstored[queue] = None
        return queue

    def set_topics(self, topics: Mapping[str, TopicInfo]) -> None:
        before, self._topics = self._topics, topics
        for queue in self.queues.values():
            if any(
                before.get(name) != topics.get(name) for name in (*queue.settings.topics, queue.settings.dead_letters)
            ):
                self.touch(queue).follow(topics)

    def advance(self, now: Moment, allowance: Allowance | None) -> Orders:
        """Without an allowance, nothing is leased."""
        orders = Orders()
        for queue in self._timers.pop_due(now.seconds, len(self.queues) + len(self._deleted)):
            self._touched[queue] = None
        for queue in list(self._touched)[:_QUEUES_AT_ONCE]:
            del self._touched[queue]
            self._unstored[queue] = None
            self._timers.set(queue, queue.advance(now, allowance, orders))
            if queue.is_deleted and not queue.closing:
                self._timers.cancel(queue)
                del self._deleted[queue]
                queue.backlog.usage.close()
            if allowance is not None and allowance.is_spent:
                break
        return orders

    def delivered(self, grants: Iterable[Grant], now: float) -> None:
        """A lease's time counts from now, however long it took to replicate."""
        for grant in grants:
            if (lease := grant.partition.backlog.leases.get(grant.lease_id)) is not None:
                lease.since = now
                verdicts.extend(grant.partition.backlog, lease, now)

    def advance_at(self) -> float:
        """When to `advance` if no event comes."""
        return -math.inf if self._touched or self._leftovers else self._timers.earliest()

    # An operator's requests.

    def existing(self, request: pb.CreateQueueRequest) -> pb.CreateQueueResponse | None:
        """The answer to a request that is to create nothing."""
        if (queue := self.queues.get(request.name)) is None:
            if len(self.queues) >= limits.MAX_QUEUES_PER_SHARD:
                raise Fault(
                    Code.LIMIT_EXCEEDED,
                    f"the partition of __skidway_queues to which {request.name!r} belongs has "
                    f"{limits.MAX_QUEUES_PER_SHARD} queues, which is the limit: delete some",
                )
            return None
        is_repeat = bool(request.request_id) and request.request_id == queue.request_id
        if not (is_repeat or request.if_missing):
            raise Fault(Code.QUEUE_EXISTS, f"queue {request.name!r} exists: change it with `skidway queue alter`")
        return pb.CreateQueueResponse(created=is_repeat, settings=queue.settings)

    def create(
        self,
        request: pb.CreateQueueRequest,
        topic_ids: Mapping[str, str],
        starts: Mapping[Place, int],
        ends: Mapping[Place, int],
    ) -> pb.CreateQueueResponse:
        """`starts` and `ends` were found in the topics of these ids."""
        if (answer := self.existing(request)) is not None:
            return answer
        settings = limits.new_settings(request.name, request.settings)
        self._check_unchanged(topic_ids)
        queue = self.touch(self._add(request.name, self._new_id(), settings))
        queue.paused, queue.request_id, queue.is_changed = request.paused, request.request_id, True
        queue.follow(self._topics, starts)
        progress.restore(queue, request.progress, ends)
        return pb.CreateQueueResponse(created=True, settings=settings)

    def alter(
        self, request: pb.AlterQueueRequest, topic_ids: Mapping[str, str], starts: Mapping[Place, int]
    ) -> pb.AlterQueueResponse:
        queue = self.find(request.name)
        settings = limits.altered_settings(queue.settings, request)
        self._check_unchanged(topic_ids)
        if settings.topics != queue.settings.topics:
            queue.end_demands(Fault(Code.UNAVAILABLE, f"the topics of queue {queue.name!r} have changed: ask again"))
        queue.backlog.settings, queue.is_changed = settings, True
        if request.HasField("paused"):
            queue.paused = request.paused
        self.touch(queue).follow(self._topics, starts)
        return pb.AlterQueueResponse(settings=settings, paused=queue.paused)

    def delete(self, name: str) -> None:
        queue = self.touch(self.find(name))
        del self.queues[name]
        self._deleted[queue] = None
        queue.is_deleted = queue.is_changed = True
        queue.end_demands(Fault(Code.UNKNOWN_QUEUE, f"queue {name!r} was deleted"))
        queue.follow(self._topics)

    def _add(self, name: str, queue_id: int, settings: pb.QueueSettings) -> Queue:
        usage = Usage(self._broker.budgets, self._broker)
        self.queues[name] = Queue(name, queue_id, settings, usage, self._new_id)
        return self.queues[name]

    def _new_id(self) -> int:
        if self._next_id == self._reserved_below:
            self._reserved_below += _IDS_PER_BLOCK
        self._next_id += 1
        return self._next_id - 1

    def _check_unchanged(self, topic_ids: Mapping[str, str]) -> None:
        for name, topic_id in topic_ids.items():
            if name not in self._topics or self._topics[name].id != topic_id:
                raise Fault(Code.UNAVAILABLE, f"topic {name!r} was deleted or created just now: try again")


def unknown_queue(name: str) -> Fault:
    return Fault(
        Code.UNKNOWN_QUEUE, f"there is no queue {name!r}: check the name, or create it with `skidway queue create`"
    )


def _reads(queue: Queue, topic: str, partition: int) -> bool:
    """Whether the queue needs a cursor there, and has none yet."""
    is_named = topic in queue.settings.topics or topic == queue.settings.dead_letters
    return is_named and (topic, partition) not in queue.readers
