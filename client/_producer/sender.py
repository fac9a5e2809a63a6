"""The producer's half on the I/O thread: it decides when each batch goes, and where.

Every batch that the accumulator takes gets an outcome within the producer's timeout, and every failure is either raised
by a flush or printed.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

from skidway.client._connection import io_thread
from skidway.client._connection.backoff import RETRY_PAUSE
from skidway.client._connection.cluster import Cluster, Route
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import Scheduler, spawn
from skidway.client._errors import BufferFullError, PermissionDeniedError, SkidwayError, from_fault
from skidway.client._producer.accumulator import Accumulator, TopicBuffer
from skidway.client._producer.batch import Batch
from skidway.client._producer.in_flight import InFlightRequests, Request
from skidway.client._producer.partition_queue import PartitionQueue
from skidway.client._producer.settings import Settings
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault
from skidway.wire.waiting import Signal

_TICK = 0.1
_REQUEST_BYTES = 4 * 1024 * 1024
# With idempotence a request can be repeated, so one lost on a dead connection need not use up the whole timeout.
_ATTEMPT_TIMEOUT = 8.0
# How long batches with room wait for a leader to answer the request before, which may be held up by one partition.
_TURN_SECONDS = 0.02

Key = tuple[str, int]


class Sender:
    def __init__(self, settings: Settings, accumulator: Accumulator[Any]) -> None:
        self.active: dict[Key, PartitionQueue] = {}  # The queues that hold batches.
        self._settings = settings
        self._accumulator = accumulator
        self.cluster = Cluster(settings.bootstrap, settings.credentials, self._on_metadata)
        self._requests = InFlightRequests(self.cluster, settings.idempotent, self._on_result)
        self._queues: dict[Key, PartitionQueue] = {}
        self._topic_ids: dict[str, str] = {}
        self._request_ids = itertools.count(1)
        self._producer_id: int | None = None
        self._producer_id_trouble = ""
        self._transaction: tuple[int, int] | None = None  # Its producer id and epoch.
        self._lookups: dict[str, asyncio.Task[None]] = {}
        self._progress = Signal()
        self._last_expiry: SkidwayError | None = None
        self._hurrying = self._overtaking = 0
        self._watched_at = 0.0
        self._scheduler = Scheduler(self._pump)
        self.poke = self._scheduler.poke
        self.paused = False
        accumulator.wake = lambda: io_thread.call_soon(self.poke)

    # What the producer waits for

    async def learn(self, topic: str, timeout: float) -> TopicBuffer:
        """Fetches a topic's metadata, creating the topic if the broker does that."""
        self._accumulator.require_open()
        (metadata,) = await self.cluster.describe([topic], timeout)
        self._topic_ids.setdefault(topic, metadata.topic_id)
        return self._accumulator.topics.setdefault(topic, TopicBuffer(metadata))

    async def wait_for_room(self, size: int) -> None:
        """Raises if room comes only from records timing out, as the caller would otherwise go on losing them."""
        deadline = monotonic() + self._settings.timeout + 2 * _TICK
        expiry = self._last_expiry
        with self.hurry(overtake=False):
            while not (room := self._accumulator.has_room(size)) and (left := deadline - monotonic()) > 0:
                await self._progress.wait_for(left)
        self._accumulator.require_open()
        if self._last_expiry is not expiry or not room:
            cause = f" The records in it are failing: {self._last_expiry}" if self._last_expiry is not expiry else ""
            raise BufferFullError(
                f"Not written: the producer's buffer of {self._settings.buffer_bytes} bytes stayed full.{cause}"
            )

    async def flush(self) -> None:
        """Waits until every batch that exists now has its outcome."""
        newest = self._accumulator.serial
        with self.hurry():
            self._take_new()
            while any(queue.batches and queue.batches[0].serial <= newest for queue in self.active.values()):
                await self._progress.wait_for(1.0)

    @contextlib.contextmanager
    def hurry(self, *, overtake: bool = True) -> Iterator[None]:
        """Batches do not linger meanwhile. With `overtake`, nor do they grow behind those that are in flight."""
        self._hurrying += 1
        self._overtaking += overtake
        self.poke()
        try:
            yield
        finally:
            self._hurrying -= 1
            self._overtaking -= overtake

    async def wait_for_answers(self) -> None:
        while any(queue.in_flight for queue in self.active.values()):
            await self._progress.wait_for(RETRY_PAUSE)

    async def stop(self) -> None:
        """Fails whatever is left, and closes the connections."""
        self._accumulator.close()
        self._take_new()
        for key, queue in self.active.items():
            fault = Fault(Code.UNAVAILABLE, f"the producer was closed first ({self._why_waiting(key, queue)})")
            while queue.batches:
                queue.give_up_first(fault)
        self._scheduler.stop()
        for lookup in self._lookups.values():
            lookup.cancel()
        self._requests.close()
        await self.cluster.close()

    # Transactions

    def use(self, producer_id: int, epoch: int) -> None:
        """The batches from now on are another transaction's. None of the last one's may be left."""
        self._transaction = producer_id, epoch
        self._queues.clear()
        self.active.clear()

    def discard(self, fault: Fault) -> None:
        """Fails every batch. Those in flight can no longer harm, once their transaction is aborted."""
        self._take_new()
        for queue in self.active.values():
            while queue.batches:
                queue.give_up_first(fault)

    # Sending

    def _take_new(self) -> None:
        for batch in self._accumulator.take_new():
            key = batch.topic, batch.partition
            if (queue := self._queues.get(key)) is None:
                queue = self._queues[key] = PartitionQueue(self._settings.idempotent, self._on_finished)
                if self._transaction is not None:
                    queue.join(*self._transaction)
            queue.batches.append(batch)
            self.active[key] = queue

    def _pump(self) -> None:
        now = monotonic()
        due = now + _TICK
        try:
            self._take_new()
            if now - self._watched_at >= _TICK * 0.9:
                self._watched_at = now
                self._requests.watch(now)
                self._expire(now)
            if not self.paused:
                due = self._send_ready(now)
        finally:
            if self.active or self._requests.unanswered:
                self._scheduler.run_in(due - monotonic())
                self._accumulator.sleep_until(due)

    def _send_ready(self, now: float) -> float:
        """Sends to each leader that has a batch due, and returns when to look again."""
        due = now + _TICK
        waiting: dict[int, list[tuple[PartitionQueue, int]]] = {}
        ready: set[int] = set()
        turns = {request.leader: request.sent_at + _TURN_SECONDS for request in self._requests.unanswered.values()}
        for key, queue in list(self.active.items()):
            if not queue.batches:
                del self.active[key]
                continue
            leader, leader_epoch = self.cluster.leader(*key)
            if leader is None:
                self._find_leader(key)
                continue
            if queue.needs_producer_id:
                self._give_producer_id(queue)
            batch = queue.next_batch(now, leader_epoch)
            if batch is None:
                due = min(due, queue.retry_at) if queue.retry_at > now else due
            elif self._may_go(queue, batch):
                waiting.setdefault(leader, []).append((queue, leader_epoch))
                lingers_until = max(batch.created + self._settings.linger, turns.get(leader, 0.0))
                if batch.full or self._hurrying or lingers_until <= now:
                    ready.add(leader)
                else:
                    due = min(due, lingers_until)
        for leader in sorted(ready):
            if (route := self.cluster.route(leader)) is not None:
                self._send_to(leader, route, waiting[leader], now)
        return due

    def _may_go(self, queue: PartitionQueue, batch: Batch) -> bool:
        """A batch with room goes on growing while the one before it is in flight."""
        return batch.full or not queue.in_flight or self._overtaking > 0

    def _send_to(self, leader: int, route: Route, queues: list[tuple[PartitionQueue, int]], now: float) -> None:
        request = Request(next(self._request_ids), route, leader)
        for queue, leader_epoch in queues:
            if not self._keeps_order(queue, route):
                continue
            while (batch := queue.next_batch(now, leader_epoch)) is not None and self._may_go(queue, batch):
                if request.size >= _REQUEST_BYTES:
                    self._dispatch(request, now)
                    request = Request(next(self._request_ids), route, leader)
                self._accumulator.close_batch(batch)
                queue.sending(batch, request.id, leader_epoch)
                request.add(batch, batch.seal(self._settings.codec, transactional=self._transaction is not None))
        if request.batches:
            self._dispatch(request, now)

    def _keeps_order(self, queue: PartitionQueue, route: Route) -> bool:
        """Order holds only within one stream."""
        earlier = (self._requests.unanswered.get(attempt.request_id) for attempt in queue.in_flight.values())
        return all(request is not None and request.route == route for request in earlier)

    def _dispatch(self, request: Request, now: float) -> None:
        left = max(batch.created for batch in request.batches) + self._settings.timeout - now
        timeout = min(left, _ATTEMPT_TIMEOUT if self._settings.idempotent else math.inf)
        self._requests.send(request, self._settings.acks, timeout, self._settings.transactional_id)

    # Outcomes

    def _on_result(self, batch: Batch, request_id: int, result: int | Fault) -> None:
        queue = self._queues.get((batch.topic, batch.partition))
        if queue is not None and queue.awaits(batch, request_id):
            if isinstance(result, Fault):
                queue.failed(batch, result, monotonic())
            else:
                queue.acknowledged(batch, result, monotonic())
            self.poke()

    def _on_finished(self, batch: Batch, base_offset: int | None, fault: Fault | None) -> None:
        self._accumulator.release(batch)
        error = None
        if fault is not None:
            error = self._error(batch, fault)
            self._accumulator.note_failure(error, batch.count)
        batch.resolve(None if self._settings.acks == pb.ACKS_NONE else base_offset, error)
        self._progress.notify()

    def _error(self, batch: Batch, fault: Fault) -> SkidwayError:
        verdict = "May or may not be written" if batch.maybe_written else "Not written"
        message = f"{verdict} to topic {batch.topic!r} partition {batch.partition}: {fault.message.rstrip('.')}."
        return from_fault(fault, message, outcome_unknown=batch.maybe_written)

    def _expire(self, now: float) -> None:
        timeout, refusal = self._settings.timeout, self.cluster.refusal()
        for key, queue in self.active.items():
            while refusal is not None and queue.batches:
                queue.give_up_first(refusal)
            while queue.batches and now - (batch := queue.batches[0]).created >= timeout:
                code = queue.last_fault.code if queue.last_fault else Code.TIMED_OUT
                if code.outcome_unknown or queue.in_flight:
                    code = Code.TIMED_OUT if batch.maybe_written or batch in queue.in_flight else Code.UNAVAILABLE
                fault = Fault(code, f"no acknowledgement within {timeout:g} s ({self._why_waiting(key, queue)})")
                queue.give_up_first(fault)
                self._last_expiry = self._error(batch, fault)

    def _why_waiting(self, key: Key, queue: PartitionQueue) -> str:
        reasons = [queue.last_fault.message.rstrip(".")] if queue.last_fault else []
        for attempt in queue.in_flight.values():
            if (request := self._requests.unanswered.get(attempt.request_id)) is not None:
                reasons.append(f"{request.route.link.address}: no answer")
        if self.cluster.leader(*key)[0] is None:
            reasons.append("the partition has no leader")
        if queue.needs_producer_id:
            reasons.append(self._producer_id_trouble)
        reasons += self.cluster.trouble().split("; ")
        return (
            "; ".join(dict.fromkeys(filter(None, reasons))) or f"sending through {','.join(self._settings.bootstrap)}"
        )

    # What a partition queue can lack

    def _on_metadata(self) -> None:
        for topic, buffer in self._accumulator.topics.items():
            metadata = self.cluster.topics[topic]
            if metadata.HasField("error"):
                continue
            buffer.update(metadata)
            if self._topic_ids[topic] != metadata.topic_id:
                self._topic_ids[topic] = metadata.topic_id
                for key, queue in self._queues.items():
                    if key[0] == topic:
                        queue.start_afresh()
        if self.active:
            self.poke()

    def _find_leader(self, key: Key) -> None:
        topic, partition = key
        if partition < len(self.cluster.topics[topic].partitions):
            self.cluster.refresh_soon()
        elif topic not in self._lookups:
            self._lookups[topic] = spawn(self._look_for(topic))

    async def _look_for(self, topic: str) -> None:
        """Batches wait for a topic that has been deleted. It may be created again; if not, they fail."""
        try:
            (metadata,) = await self.cluster.describe([topic], self._settings.timeout)
            count = len(metadata.partitions)
            fault = Fault(Code.UNKNOWN_PARTITION, f"the topic was replaced by one with {count} partitions")
        except SkidwayError as error:
            if error.code != Code.UNKNOWN_TOPIC.name:
                await asyncio.sleep(RETRY_PAUSE)
                return
            count, fault = 0, Fault(Code.UNKNOWN_TOPIC, str(error))
        finally:
            del self._lookups[topic]
        for (name, partition), queue in self.active.items():
            while name == topic and partition >= count and queue.batches:
                queue.give_up_first(fault)
        self.poke()

    def _give_producer_id(self, queue: PartitionQueue) -> None:
        if self._producer_id is not None and self._producer_id != queue.spent_producer_id:
            queue.producer_id = self._producer_id
        elif "" not in self._lookups:
            self._lookups[""] = spawn(self._get_producer_id())

    async def _get_producer_id(self) -> None:
        try:
            request = pb.CreateProducerRequest()
            reply = await self.cluster.call(request, pb.CreateProducerResponse, self._settings.timeout)
            self._producer_id = reply.producer_id
        except PermissionDeniedError as error:
            for queue in self.active.values():
                while queue.needs_producer_id and queue.batches:
                    queue.give_up_first(Fault(Code.PERMISSION_DENIED, str(error)))
        except SkidwayError as error:
            self._producer_id_trouble = f"no producer id: {str(error).rstrip('.')}"
            await asyncio.sleep(RETRY_PAUSE)
        finally:
            del self._lookups[""]
            self.poke()
