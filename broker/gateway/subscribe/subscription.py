"""One `Subscribe` stream: the broker is a member of the group on behalf of a thin client.

Only what the client has acknowledged is committed. A partition is given up only when the client cannot be working on
it: it has acknowledged the revocation, closed its side, or has no records in flight. If the stream breaks otherwise,
the member just falls silent, and its session timeout is the client's time to notice.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from skidway.broker.gateway.forwarding.partitions import OffsetQuery, PartitionRouter
from skidway.broker.gateway.groups.requests import GroupRequests
from skidway.broker.gateway.subscribe.fetcher import HeldPartition, SubscriptionFetcher
from skidway.broker.gateway.subscribe.outbox import Outbox
from skidway.broker.node.node import Node
from skidway.broker.node.waiting import Signal, start_optional
from skidway.coordinator.groups import Partition, processing_timeout_ms, session_timeout_ms
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault

_DEFAULT_WINDOW = 4
_JOIN_SECONDS = 30.0
_HEARTBEAT_WAIT_MS = 1000
_CANCELLATION_SECONDS = 0.05
_FAREWELL_SECONDS = 1.0


class Subscription:
    def __init__(self, node: Node, router: PartitionRouter, groups: GroupRequests, asked: pb.Subscription) -> None:
        self._node = node
        self._now = node.env.now
        self._router = router
        self._groups = groups
        self._asked = asked
        self._session = session_timeout_ms(asked.session_timeout_ms) / 1000
        self._member_id = node.env.random_id()
        self._epoch = 0
        self._held: dict[Partition, HeldPartition] = {}
        self._changed = Signal()
        self._outbox = Outbox(asked.window or _DEFAULT_WINDOW, self._changed, self._now)
        self._fetcher = SubscriptionFetcher(node, router, asked, self._outbox, self._changed, self._commit_request)
        self._released = False  # Since the last heartbeat was sent.
        self._client_stopped = asked.no_acks
        self._ended = False
        self._commit_fault: Fault | None = None

    async def run(
        self, requests: AsyncIterator[pb.SubscribeRequest], write: Callable[[pb.SubscribeResponse], Awaitable[None]]
    ) -> None:
        # The node owns this task, since the last commit and the leave must outlast a cancelled call.
        committer = self._node.tasks.spawn(self._commit_and_leave())
        work = [
            self._read_acks(requests),
            self._outbox.write_all(write, no_acks=self._asked.no_acks),
            self._stay_in_group(),
            self._fetcher.run(),
            self._watch_client(),
        ]
        tasks = [start_optional(coroutine) for coroutine in work]
        try:
            done, _ = await asyncio.wait([committer, *tasks], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._ended = True
            self._changed.notify()
        # A client that subscribes again at once should find its commits made, but must hear soon of a lost group.
        failed = [task for task in tasks if task in done and task.exception() is not None]
        await asyncio.wait([committer], timeout=_FAREWELL_SECONDS if failed else None)
        for task in failed:
            task.result()
        if self._commit_fault is not None:
            raise self._commit_fault
        if committer.cancelled():
            raise Fault(Code.UNAVAILABLE, f"node {self._node.node_id} is stopping: subscribe through another broker")

    async def _read_acks(self, requests: AsyncIterator[pb.SubscribeRequest]) -> None:
        async for request in requests:
            if not request.HasField("ack"):
                raise Fault(Code.INVALID_ARGUMENT, "only acks may follow the subscription: open a stream for another")
            self._outbox.acknowledge(request.ack)
        if self._asked.no_acks:
            await asyncio.Event().wait()
        if self._outbox.in_flight:
            # A front end may end the requests of a broken stream as if the client had closed them, and only then
            # cancel this call. gRPC does.
            await asyncio.sleep(_CANCELLATION_SECONDS)
        self._client_stopped = True

    async def _watch_client(self) -> None:
        limit_ms = processing_timeout_ms(self._asked.processing_timeout_ms)
        while (left := limit_ms / 1000 - self._outbox.silence()) > 0:
            await asyncio.sleep(left)
        self._client_stopped = True
        raise Fault(
            Code.FENCED_MEMBER,
            f"the client acknowledged nothing for {limit_ms} ms and has left group {self._asked.group!r}: send each "
            "reply's sequence back as `ack`; if processing is slow, lower max_records or raise processing_timeout_ms",
        )

    async def _stay_in_group(self) -> None:
        lease_end = self._now() + _JOIN_SECONDS
        while True:
            sent_at, self._released = self._now(), False
            call = start_optional(self._groups.heartbeat(self._heartbeat_request(), lease_end))
            call.add_done_callback(lambda _: self._changed.notify())
            try:
                await self._changed.until(partial(self._is_over, call), math.inf)
                if not call.done():
                    continue
                reply = call.result()
            finally:
                call.cancel()
            if not self._epoch and self._now() - sent_at > self._session / 3:
                continue  # The join was so slow that little of its session is certain. Repeating it is safe.
            lease_end = sent_at + self._session
            await self._apply_assignment(reply)

    def _is_over(self, call: asyncio.Future[pb.HeartbeatResponse]) -> bool:
        return call.done() or self._released

    def _heartbeat_request(self) -> pb.HeartbeatRequest:
        asked = self._asked
        return pb.HeartbeatRequest(
            group=asked.group,
            member_id=self._member_id,
            member_epoch=self._epoch,
            topics=asked.topics,
            owned=[
                pb.OwnedPartition(topic_id=key.topic_id, partition=key.number, current_offset=held.acked_offset)
                for key, held in self._held.items()
            ],
            max_wait_ms=_HEARTBEAT_WAIT_MS,
            session_timeout_ms=asked.session_timeout_ms,
            processing_timeout_ms=asked.processing_timeout_ms,
            instance_id=asked.instance_id,
            client_name=asked.client_name,
        )

    async def _apply_assignment(self, reply: pb.HeartbeatResponse) -> None:
        self._epoch = reply.member_epoch
        given = {Partition(assigned.topic_id, assigned.partition): assigned for assigned in reply.assignment}
        losing = [held for key, held in self._held.items() if key not in given and not held.revoked]
        if losing:
            for held in losing:
                held.revoked = True
            revoked = pb.PartitionList(partitions=[held.assigned for held in losing])
            self._outbox.put(pb.SubscribeResponse(revoked=revoked), partial(_give_up, losing))

        gained = await self._find_positions([assigned for key, assigned in given.items() if key not in self._held])
        if gained or not self._outbox.sequence:
            self._outbox.put(pb.SubscribeResponse(assigned=pb.PartitionList(partitions=[h.assigned for h in gained])))
        for held in gained:
            self._held[Partition(held.assigned.topic_id, held.assigned.partition)] = held
            self._fetcher.add(held)

    async def _find_positions(self, gained: list[pb.AssignedPartition]) -> list[HeldPartition]:
        partitions, from_end = [], []
        for assigned in gained:
            if assigned.HasField("committed_offset"):
                partitions.append(_starting_at(assigned, assigned.committed_offset))
            elif self._asked.start == pb.EDGE_LATEST:
                from_end.append(assigned)
            else:
                partitions.append(HeldPartition(assigned, 0, None, has_position=False))
        return partitions + await self._start_at_end(from_end)

    async def _start_at_end(self, gained: list[pb.AssignedPartition]) -> list[HeldPartition]:
        """Commits each partition's end before the client hears of it, or the next owner would choose a later one.

        A partition whose end cannot be found or committed now is left for the next heartbeat.
        """
        queries = [OffsetQuery(p.topic, p.partition) for p in gained]
        found = await self._router.list_offsets(queries, committed=self._fetcher.committed)
        partitions = [_starting_at(p, o.high_watermark) for p, o in zip(gained, found, strict=True) if o.fault is None]
        if self._asked.no_acks or not partitions:
            return partitions
        request = self._commit_request([held.at(held.next_offset) for held in partitions])
        try:
            reply = await self._groups.commit(request, self._now() + self._session / 3)
        except Fault:
            return []
        return [held for held, result in zip(partitions, reply.results, strict=True) if not result.HasField("error")]

    async def _commit_and_leave(self) -> None:
        def has_work() -> bool:
            return self._ended or any(held.to_commit is not None or held.given_up for held in self._held.values())

        try:
            last = False
            while not last:
                await self._changed.until(has_work, math.inf)
                last = self._ended
                # Taken before the commit, so that each of these is in it with its final offset.
                given_up = [key for key, held in self._held.items() if held.given_up]
                await self._commit()
                for key in given_up:
                    del self._held[key]
                    self._released = True
                    self._changed.notify()
            if self._client_stopped or not self._outbox.in_flight:
                leave = pb.HeartbeatRequest(group=self._asked.group, member_id=self._member_id, leave=True)
                await self._groups.heartbeat(leave, self._now() + self._session)
        except Fault as fault:
            self._commit_fault = fault

    async def _commit(self) -> None:
        offsets = []
        for held in self._held.values():
            if held.to_commit is not None:
                offsets.append(held.at(held.to_commit))
                held.to_commit = None
        if not offsets:
            return
        try:
            reply = await self._groups.commit(self._commit_request(offsets), self._now() + self._session)
            faults = [Fault.from_proto(result.error) for result in reply.results if result.HasField("error")]
        except Fault as fault:
            faults = [fault]
        for refusal in faults:
            if refusal.code is not Code.UNKNOWN_TOPIC:  # A deleted topic needs no commit.
                raise refusal

    def _commit_request(self, offsets: list[pb.CommittedOffset]) -> pb.CommitRequest:
        return pb.CommitRequest(
            group=self._asked.group, member_id=self._member_id, member_epoch=self._epoch, offsets=offsets
        )


def _starting_at(assigned: pb.AssignedPartition, offset: int) -> HeldPartition:
    return HeldPartition(assigned, offset, offset, has_position=True)


def _give_up(partitions: list[HeldPartition]) -> None:
    for held in partitions:
        held.given_up = True
