"""A worker's calls, on the node that dispatches its queue. Records leave here as batches."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from functools import partial
from typing import NamedTuple

from skidway.broker.gateway.limits import MAX_WAIT, check_not_negative
from skidway.broker.gateway.queues.dispatcher import ROUND_COST, Deliveries, Dispatcher
from skidway.coordinator.queues import Demand, Grant, Moment, Queue
from skidway.coordinator.queues.limits import MAX_REPLY_BYTES, check_verdicts
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault

_VERDICT_COST = 25
_EXTENSION_COST = 2
_SLICE_COST = ROUND_COST // 2
_UNCONFIRMED_COST = 20 * ROUND_COST
"""A stream is not read while so much of it waits."""
_REQUEST_COST = 200
_REPLY_SECONDS = 1.0


class _Settled(NamedTuple):
    stale: Sequence[pb.StaleVerdict] = ()
    ended: Sequence[int] = ()
    sequence: int | None = None
    """Set for the last part of a stream's request."""


_Pending = asyncio.Future[_Settled | Fault]


def _submit_settling(
    dispatcher: Dispatcher,
    find_queue: Callable[[], Queue],
    worker_id: str,
    verdicts: Sequence[pb.Verdict],
    extend: Sequence[int],
) -> Iterator[tuple[_Pending, int]]:
    """In slices, each with its cost. An extension stores nothing, so it asks for a write of its own to prove itself."""

    def settle(some: list[pb.Verdict], now: Moment) -> _Settled:
        return _Settled(stale=dispatcher.shard.touch(find_queue()).settle(some, worker_id, now))

    def extend_some(lease_ids: Sequence[int], now: Moment) -> _Settled:
        return _Settled(ended=dispatcher.shard.touch(find_queue()).extend(lease_ids, now.seconds))

    some: list[pb.Verdict] = []
    cost = 0
    for number, verdict in enumerate(verdicts, 1):
        some.append(verdict)
        cost += _VERDICT_COST + len(verdict.offsets) // 2
        if cost >= _SLICE_COST or number == len(verdicts):
            newest = any(each.outcome == pb.OUTCOME_EXTEND for each in some)
            yield dispatcher.submit(partial(settle, some), cost, newest=newest), cost
            some, cost = [], 0
    for first in range(0, len(extend), step := _SLICE_COST // _EXTENSION_COST):
        lease_ids = extend[first : first + step]
        cost = _EXTENSION_COST * len(lease_ids)
        yield dispatcher.submit(partial(extend_some, lease_ids), cost, newest=True), cost


def _add_leases(leases: MutableSequence[pb.Lease], grants: Sequence[Grant]) -> None:
    for grant in grants:
        partition = grant.partition
        leases.add(  # type: ignore[attr-defined]
            id=grant.lease_id,
            topic=partition.topic,
            partition=partition.number,
            topic_id=partition.info.id,
            attempt=grant.attempt,
            offsets=grant.offsets,
            batches=grant.batches,
            duration_ms=grant.duration_ms,
            size_bytes=grant.size,
            redriven=partition.redriven,
        )


async def settle(dispatcher: Dispatcher, request: pb.SettleRequest, deadline: float) -> pb.SettleResponse:
    shard, response = dispatcher.shard, pb.SettleResponse()
    find_queue = partial(shard.find, request.queue)

    def finish(now: Moment) -> _Settled:
        queue = find_queue()
        if request.release_all:
            held = shard.touch(queue).leases_of(Demand.of(pb.Worker(id=request.worker_id, only=request.only)))
            queue.abandon(held, now) if request.started else queue.release(held)
        return _Settled()

    parts = _submit_settling(dispatcher, find_queue, request.worker_id, request.verdicts, request.extend)
    for pending in [*(pending for pending, _ in parts), dispatcher.submit(finish)]:
        settled = await dispatcher.answer_to(pending, deadline)
        response.stale.extend(settled.stale)
        response.ended_leases.extend(settled.ended)
    return response


async def take(dispatcher: Dispatcher, request: pb.TakeRequest, deadline: float) -> pb.TakeResponse:
    node, name, response = dispatcher.node, request.worker.queue, pb.TakeResponse()
    demand = Demand.of(request.worker, once=True)
    demand.records, demand.bytes = request.max_records or 1, request.max_bytes or MAX_REPLY_BYTES
    deliveries, now = Deliveries(node, demand), node.env.now()
    wait_until = min(
        now + min(request.max_wait_ms / 1000, MAX_WAIT), deadline - min(_REPLY_SECONDS, (deadline - now) / 4)
    )

    def stop(now: Moment) -> None:
        if deliveries.queue is not None:
            deliveries.queue.close(demand)

    try:
        parts = list(
            _submit_settling(dispatcher, partial(dispatcher.shard.find, name), demand.worker_id, request.verdicts, ())
        )
        opened = dispatcher.submit(lambda now: dispatcher.open(name, deliveries))
        for pending, _ in parts:
            response.stale.extend((await dispatcher.answer_to(pending, deadline)).stale)
        await dispatcher.answer_to(opened, deadline)
        if not await deliveries.changed.until(lambda: deliveries.grants or deliveries.fault, wait_until):
            # A grant may be on its way, and has arrived by the time that this has run.
            await dispatcher.answer_to(dispatcher.submit(stop, is_question=False), deadline)
        if deliveries.fault is not None:
            raise Fault(deliveries.fault.code, deliveries.fault.message)
        _add_leases(response.leases, deliveries.pop_all())
        return response
    finally:
        dispatcher.submit(lambda now: dispatcher.close(deliveries), is_question=False)


class LocalStream:
    """A `Work` stream to a dispatcher on this node. It looks like one to another node."""

    def __init__(self, dispatcher: Dispatcher, worker: pb.Worker) -> None:
        self._dispatcher = dispatcher
        self._name = worker.queue
        self._demand = Demand.of(worker)
        self._deliveries = Deliveries(dispatcher.node, self._demand)
        self._changed = self._deliveries.changed
        self._pending: deque[tuple[_Pending, int]] = deque()
        self._pending_cost = 0
        self._parts: list[_Settled] = []
        """Of a request that takes several rounds. They are told in the reply that confirms it."""
        self._sequence = 0
        self._has_begun = self._has_replied = self._is_ending = False

    async def send(self, request: pb.WorkRequest) -> None:
        await self._changed.until(lambda: self._pending_cost < _UNCONFIRMED_COST, math.inf)
        dispatcher, is_first = self._dispatcher, not self._has_begun
        self._check(request)
        self._has_begun, self._is_ending, self._sequence = True, request.last, request.sequence or self._sequence
        if is_first:
            self._demand.bytes = 0 if request.credit_bytes else math.inf
            self._await(dispatcher.submit(self._open), 0)
        for part in _submit_settling(dispatcher, self._queue, self._demand.worker_id, request.verdicts, request.extend):
            self._await(*part)
        self._await(dispatcher.submit(partial(self._give_credit, request)), _REQUEST_COST)

    async def receive(self) -> pb.WorkResponse:
        deliveries, pending = self._deliveries, self._pending
        while True:
            await self._changed.until(
                lambda: deliveries.grants or deliveries.fault or (pending and pending[0][0].done()), math.inf
            )
            response = pb.WorkResponse()
            while pending and pending[0][0].done():
                answer, cost = pending.popleft()
                if isinstance(settled := answer.result(), Fault):
                    deliveries.fail(
                        Fault(Code.OUTCOME_UNKNOWN, settled.message) if self._is_in_doubt(settled) else settled
                    )
                    break
                self._pending_cost -= cost
                self._parts.append(settled)
                if settled.sequence is not None:
                    for part in self._parts:
                        response.stale.extend(part.stale)
                        response.ended_leases.extend(part.ended)
                    self._parts = []
                    response.confirmed_sequence = settled.sequence or response.confirmed_sequence
            if deliveries.fault is not None:
                raise Fault(deliveries.fault.code, deliveries.fault.message)
            self._changed.notify()
            self._add_grants(response)
            response.last = self._is_ending and not pending
            if not self._has_replied:
                self._has_replied, response.dispatcher = True, self._dispatcher.node.node_id
            if response.ListFields():
                return response

    def close(self) -> None:
        self._dispatcher.submit(lambda now: self._dispatcher.close(self._deliveries), is_question=False)

    def _check(self, request: pb.WorkRequest) -> None:
        check_not_negative(request, "credit", "credit_bytes", "sequence")
        check_verdicts(request.verdicts, request.extend, self._demand.worker_id)
        if self._has_begun and request.HasField("worker"):
            raise Fault(Code.INVALID_ARGUMENT, "only the first request names the worker: open a stream for another")
        if 0 < request.sequence <= self._sequence:
            raise Fault(Code.INVALID_ARGUMENT, f"sequence {request.sequence} follows {self._sequence}: it must rise")

    def _is_in_doubt(self, fault: Fault) -> bool:
        """That one request was not carried out says nothing of those before it."""
        return self._has_replied and fault.code.retriable

    def _await(self, answer: _Pending, cost: int) -> None:
        self._pending.append((answer, cost))
        self._pending_cost += cost
        answer.add_done_callback(lambda _: self._changed.notify())

    def _add_grants(self, response: pb.WorkResponse) -> None:
        if self._deliveries.grants:
            grants, had_room = self._deliveries.pop_all(), self._demand.room > 0
            _add_leases(response.leases, grants)
            self._demand.sent(grants)
            if not had_room and self._demand.room > 0:
                self._dispatcher.submit(self._review, is_question=False)

    # These run in the dispatcher's rounds.

    def _queue(self) -> Queue:
        queue = self._deliveries.queue
        if queue is None or queue.is_deleted:
            raise Fault(Code.UNKNOWN_QUEUE, f"queue {self._name!r} was deleted")
        return queue

    def _open(self, now: Moment) -> _Settled:
        self._dispatcher.open(self._name, self._deliveries)
        return _Settled()

    def _review(self, now: Moment) -> None:
        self._dispatcher.shard.touch(self._queue()).review(self._demand)

    def _give_credit(self, request: pb.WorkRequest, now: Moment) -> _Settled:
        demand = self._demand
        demand.records = (0 if request.withdraw_credit else demand.records) + request.credit
        demand.bytes += request.credit_bytes
        self._review(now)
        if request.last:
            self._dispatcher.close(self._deliveries)
        return _Settled(sequence=request.sequence)
