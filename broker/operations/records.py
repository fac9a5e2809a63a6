"""Writing, reading and deleting records, and finding offsets.

In a request for many partitions, only the denied ones fail. A read is checked again after its wait, so that a user
never gets records that were written after the permission was revoked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from skidway.broker.gateway import Gateway
from skidway.broker.gateway.forwarding.partitions import Batch, OffsetQuery
from skidway.broker.gateway.messages import is_committed, offsets_message
from skidway.broker.gateway.records import deletion
from skidway.broker.gateway.records.requests import in_doubt_if_repeatable
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.log_bounds import delete_records_before, epoch_at
from skidway.broker.node.newest_record import newest_record
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer, paced, paced_map
from skidway.broker.node.partitions import FetchDeadline, Fetched, Offsets, Position
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.writes import Acks, Write
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.parts import check_count, with_refusals, without
from skidway.broker.operations.topics import TopicOperations
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Topic
from skidway.v1 import admin_pb2
from skidway.v1 import broker_pb2 as pb
from skidway.v1.search_pb2 import SearchRequest, SearchResponse
from skidway.wire.errors import Code, Fault

LATEST, EARLIEST, MAX_TIMESTAMP = -1, -2, -3
"""In the place of a timestamp, as in Kafka."""


class WrongLeaderEpoch(Fault):
    def __init__(self, claimed: int, current: int) -> None:
        super().__init__(Code.NOT_LEADER, f"the leader epoch is {current}, not {claimed}")
        self.is_stale = claimed < current
        """Whether it is the caller that is behind, and not this broker."""


class RecordOperations:
    def __init__(
        self, node: Node, gateway: Gateway, authorizer: Authorizer, audit: AuditLog, topics: TopicOperations
    ) -> None:
        self._node = node
        self._gateway = gateway
        self._authorizer = authorizer
        self._audit = audit
        self._topics = topics

    async def create_producer_id(self, caller: Caller, deadline: float) -> int:
        self._authorizer.check(caller, Action.WRITE, Resource.TOPIC, None)
        return await self._node.admin.new_producer_id(deadline)

    async def produce_batches(
        self,
        caller: Caller,
        batches: Sequence[Batch],
        acks: Acks,
        deadline: float,
        *,
        leader_only: bool,
        objection: Callable[[bytes], Fault | None] | None = None,
        claim: TransactionClaim | None = None,
    ) -> list[Write]:
        """Appends the batches in order. Pass the result to `settle` for the outcomes.

        `objection` applies a protocol's own rules to each batch that the caller may write.
        """
        if claim and (
            denied := self._authorizer.denial(caller, Action.WRITE, Resource.TRANSACTIONAL_ID, claim.transactional_id)
        ):
            return await paced_map(lambda _: Write.refused(denied), batches)
        refusals = await self._authorizer.topic_denials(caller, Action.WRITE, (batch.topic for batch in batches))
        if objection is not None:
            pacer = Pacer()
            for index, batch in enumerate(batches):
                if pacer.spend():
                    await pacer.give_way()
                if index not in refusals and (fault := objection(batch.data)) is not None:
                    refusals[index] = fault
        allowed = without(batches, refusals)
        writes = await self._gateway.partitions.produce(allowed, acks, deadline, leader_only=leader_only, claim=claim)
        return await with_refusals(writes, refusals, Write.refused)

    async def bad_records(self, caller: Caller, batch: Batch, limit: int) -> list[tuple[int, str]]:
        """The index and the fault of up to `limit` of the records that had the batch refused."""
        self._authorizer.check(caller, Action.WRITE, Resource.TOPIC, batch.topic)
        return await self._node.partitions.bad_records(batch.topic, batch.data, limit)

    async def produce_records(self, caller: Caller, request: pb.ProduceRequest, deadline: float) -> pb.ProduceResponse:
        with in_doubt_if_repeatable(request):
            self._authorizer.check(caller, Action.WRITE, Resource.TOPIC, request.topic)
            if request.HasField("transaction"):
                name = request.transaction.transactional_id
                self._authorizer.check(caller, Action.WRITE, Resource.TRANSACTIONAL_ID, name)
        return await self._gateway.records.produce(
            request, deadline, partial(self._topics.find, caller, auto_create=True)
        )

    async def fetch_batches(
        self,
        caller: Caller,
        positions: Sequence[Position],
        min_bytes: int,
        max_bytes: int,
        deadline: FetchDeadline,
        *,
        leader_only: bool,
        leader_epochs: Sequence[int] = (),
    ) -> list[Fetched]:
        """`leader_epochs`, if given, has the epoch that the caller expects for each position, or -1."""
        refusals = await self._authorizer.topic_denials(caller, Action.READ, (position.topic for position in positions))
        if leader_epochs:
            positions = await self._pin(positions, leader_epochs, refusals)
        if refusals:
            deadline.expire()
        allowed = without(positions, refusals)
        results = await self._gateway.partitions.fetch(allowed, min_bytes, max_bytes, deadline, leader_only=leader_only)
        revocations = await self._authorizer.topic_denials(caller, Action.READ, (p.topic for p in allowed))
        for index, revoked in revocations.items():
            results[index] = _failed_fetch(revoked)
        return await with_refusals(results, refusals, _failed_fetch)

    async def fetch_records(self, caller: Caller, request: pb.FetchRequest, deadline: float) -> pb.FetchResponse:
        self._authorizer.check(caller, Action.READ, Resource.TOPIC, request.topic)
        response = await self._gateway.records.fetch(request, deadline)
        self._authorizer.check(caller, Action.READ, Resource.TOPIC, request.topic)
        return response

    async def search(self, caller: Caller, request: SearchRequest, deadline: float) -> SearchResponse:
        self._authorizer.check(caller, Action.READ, Resource.TOPIC, request.topic)
        check_count(max(len(request.partitions), len(request.ranges)), "partitions")
        response = await self._gateway.search.search(request, deadline)
        self._authorizer.check(caller, Action.READ, Resource.TOPIC, request.topic)
        return response

    async def list_offsets(
        self, caller: Caller, request: pb.ListOffsetsRequest, deadline: float
    ) -> pb.ListOffsetsResponse:
        check_count(len(request.queries), "queries")
        queries = [
            OffsetQuery(q.topic, q.partition, q.timestamp_ms if q.HasField("timestamp_ms") else None)
            async for q in paced(request.queries)
        ]
        await self._node.admin.joined(deadline)
        refusals = await self._authorizer.topic_denials(caller, Action.DESCRIBE, (query.topic for query in queries))
        found = await self._gateway.partitions.list_offsets(
            without(queries, refusals), leader_only=request.leader_only, committed=is_committed(request.isolation)
        )
        results = await with_refusals(found, refusals, lambda fault: Offsets(fault=fault))
        return pb.ListOffsetsResponse(results=await paced_map(offsets_message, results))

    # The rest are answered only by a partition's leader, and never forwarded.

    async def find_offset(
        self,
        caller: Caller,
        topic: str,
        partition: int,
        timestamp_ms: int,
        leader_epoch: int,
        asked_at: float | None = None,
        *,
        committed: bool = False,
    ) -> tuple[int, int, int]:
        """The offset for a time, `EARLIEST`, `LATEST` or `MAX_TIMESTAMP`, with its timestamp and leader epoch, or -1.

        Questions with the same `asked_at` share one check that this node still leads.
        """
        leader = self._leader(caller, topic, partition, leader_epoch)
        if timestamp_ms == EARLIEST:
            return leader.log.start_offset, -1, epoch_at(leader, leader.log.start_offset)
        await self._node.partitions.confirm_leadership(asked_at)
        offsets = await self._node.partitions.offsets_at(
            topic, partition, None if timestamp_ms < 0 else timestamp_ms, committed=committed
        )
        if offsets.fault is not None:
            raise offsets.fault
        if timestamp_ms == LATEST:
            return offsets.high_watermark, -1, leader.epoch
        if timestamp_ms == MAX_TIMESTAMP:
            offsets.found = await newest_record(leader.log, offsets.high_watermark, committed=committed)
            leader.raise_if_resigned()
        return (-1, -1, -1) if offsets.found is None else (*offsets.found, epoch_at(leader, offsets.found[0]))

    def end_of_epoch(
        self, caller: Caller, topic: str, partition: int, epoch: int, leader_epoch: int
    ) -> tuple[int, int]:
        """The latest epoch that is no later than `epoch`, and the offset at which it ends."""
        return self._leader(caller, topic, partition, leader_epoch).log.end_of_epoch(epoch)

    def log_start_offset(self, caller: Caller, topic: str, partition: int) -> int:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.TOPIC, topic)
        return self._node.partitions.leader(topic, partition).log.start_offset

    async def delete_records(
        self, caller: Caller, topic: str, partition: int, before: int | None, deadline: float
    ) -> int:
        """Returns the log's new start. None deletes all that can be read."""
        self._authorizer.check(caller, Action.ADMIN, Resource.TOPIC, topic)
        with self._audit.change(caller, "delete records", topic=topic, partition=partition, before=before) as change:
            start = change.details["before"] = await delete_records_before(
                self._node, topic, partition, before, deadline
            )
        return start

    async def truncate(
        self, caller: Caller, request: admin_pb2.DeleteRecordsRequest, deadline: float
    ) -> admin_pb2.DeleteRecordsResponse:
        """As `delete_records`, for several partitions and through any broker."""
        self._authorizer.check(caller, Action.ADMIN, Resource.TOPIC, request.topic)
        check_count(len(request.partitions), "partitions")
        starts = (f"{each.partition}={each.offset}" for each in request.partitions)
        with self._audit.change(caller, "delete records", topic=request.topic, before=starts) as change:
            response = await deletion.delete_records(self._node, request, deadline)
            faults = (Fault.from_proto(r.error) if r.HasField("error") else None for r in response.results)
            change.is_real = any(fault is None or fault.outcome_unknown for fault in faults)
        return response

    def _leader(self, caller: Caller, topic: str, partition: int, leader_epoch: int) -> LeaderReplica:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.TOPIC, topic)
        self._check_epoch(topic, partition, leader_epoch)
        return self._node.partitions.leader(topic, partition)

    async def _pin(
        self, positions: Sequence[Position], epochs: Sequence[int], refusals: dict[int, Fault]
    ) -> list[Position]:
        """Ties each position to the topic whose epoch was checked. Those that fail are added to `refusals`."""
        pinned, pacer = list(positions), Pacer()
        for index, (position, epoch) in enumerate(zip(positions, epochs, strict=True)):
            if epoch == -1 or index in refusals:
                continue
            if pacer.spend():
                await pacer.give_way()
            try:
                topic = self._check_epoch(position.topic, position.partition, epoch, position.topic_id)
            except Fault as fault:
                refusals[index] = fault
            else:
                pinned[index] = position if position.topic_id else position._replace(topic_id=topic.id)
        return pinned

    def _check_epoch(self, name: str, index: int, leader_epoch: int, topic_id: str = "") -> Topic:
        topic, partition = self._node.partitions.locate(name, index, topic_id)
        if leader_epoch not in (-1, partition.leader_epoch):
            raise WrongLeaderEpoch(leader_epoch, partition.leader_epoch)
        return topic


def _failed_fetch(fault: Fault) -> Fetched:
    return Fetched(fault=fault)
