"""Requests for any partition: served here if this node leads it, and otherwise forwarded to its leader."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from skidway.broker.gateway import messages
from skidway.broker.gateway.forwarding.fetches import FetchForwarder
from skidway.broker.gateway.forwarding.leaders import REPLY_SECONDS, is_fenced, ms_until, read_fault
from skidway.broker.gateway.forwarding.writes import ProduceForwarder
from skidway.broker.node import rpc
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer, paced, paced_map
from skidway.broker.node.partitions import FetchDeadline, Fetched, Offsets, Position
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.writes import Acks, Write
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault

_QUEUED_REQUEST_BYTES = 1024  # Roughly what even an empty request costs while it waits.


class Batch(NamedTuple):
    topic: str
    partition: int
    data: bytes
    topic_id: str = ""
    may_carry_on: bool = False
    """These two are as in `Partitions.produce`, and only for `leader_only`."""


class OffsetQuery(NamedTuple):
    topic: str
    partition: int
    timestamp_ms: int | None = None


class PartitionRouter:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._fetches = FetchForwarder(node)
        self._forwarders: dict[int, ProduceForwarder] = {}
        node.on_image(self._close_forwarders_to_fenced)

    async def produce(
        self,
        batches: Sequence[Batch],
        acks: Acks,
        deadline: float,
        *,
        leader_only: bool = False,
        claim: TransactionClaim | None = None,
        ranges: Sequence[pb.MirrorRange] = (),
    ) -> list[Write]:
        """Hand the batches to their leaders, in order. Pass the result to `settle` for the outcomes.

        A mirror gives `ranges`, one for each.
        """
        if leader_only and not ranges:  # The usual case, in which there is nothing to sort.
            produce = self._node.partitions.produce
            return [
                await produce(b.topic, b.partition, b.data, acks, b.topic_id, b.may_carry_on, claim) for b in batches
            ]
        writes: dict[int, Write] = {}
        for leader, indexes in self._by_leader(batches, leader_only).items():
            if leader == self._node.node_id:
                for index in indexes:
                    if ranges:
                        writes[index] = await self._node.mirrors.write(*batches[index][:3], ranges[index])
                    else:
                        writes[index] = await self._node.partitions.produce(*batches[index][:3], acks, claim=claim)
                continue
            # It may have been fenced while the batches for another leader were handed over.
            forwarder = None if is_fenced(self._node, leader) else self._forwarder(leader)
            if forwarder is None or not await forwarder.wait_for_room(deadline):
                behind = Fault(Code.UNAVAILABLE, f"the leader, node {leader}, takes no more, so this try was refused")
                writes.update((index, Write.refused(behind)) for index in indexes)
                continue
            request = pb.ProduceStreamRequest(
                acks=messages.acks_message(acks), timeout_ms=max(1, ms_until(self._node, deadline)), leader_only=True
            )
            if claim is not None:
                request.transactional_id, request.sequence_gaps = claim.transactional_id, claim.sequence_gaps
            size, pacer = _QUEUED_REQUEST_BYTES, Pacer()
            for index in indexes:
                if pacer.spend():
                    await pacer.give_way()
                topic, partition, data = batches[index][:3]
                size += len(data)
                request.batches.add(topic=topic, partition=partition, batch=data)
                if ranges:
                    request.mirror_ranges.append(ranges[index])
                writes[index] = Write(f"partition {partition} of {topic!r}", -1, -1)
            forwarder.send(request, [writes[index] for index in indexes], size)
        return [writes[index] for index in range(len(batches))]

    async def fetch(
        self,
        positions: Sequence[Position],
        min_bytes: int,
        max_bytes: int,
        fetch_deadline: FetchDeadline,
        *,
        leader_only: bool = False,
    ) -> list[Fetched]:
        """As `Partitions.fetch`. With several leaders, the first to answer ends the wait of the others."""
        parts = {} if leader_only else self._by_leader(positions, leader_only=False)
        if leader_only or all(leader == self._node.node_id for leader in parts):
            return await self._node.partitions.fetch(positions, min_bytes, max_bytes, fetch_deadline)
        results = [Fetched() for _ in positions]

        async def fetch_part(leader: int, indexes: list[int]) -> None:
            wanted = ([positions[i] for i in indexes], -(-min_bytes // len(parts)), -(-max_bytes // len(parts)))
            if leader == self._node.node_id:
                fetched = await self._node.partitions.fetch(*wanted, fetch_deadline)
            else:
                fetched = await self._fetches.fetch(leader, *wanted, fetch_deadline)
            fetch_deadline.expire()
            for index, result in zip(indexes, fetched, strict=True):
                results[index] = result

        await asyncio.gather(*(fetch_part(*part) for part in parts.items()))
        # Each leader may have gone over its share with its first batch; only the first of all is allowed to.
        total = 0
        for result in results:
            if total and total + len(result.batches) > max_bytes:
                result.batches = b""
            total += len(result.batches)
        return results

    async def list_offsets(
        self, queries: Sequence[OffsetQuery], *, leader_only: bool = False, committed: bool = True
    ) -> list[Offsets]:
        results = [Offsets() for _ in queries]

        async def ask(leader: int, indexes: list[int]) -> None:
            wanted = [queries[index] for index in indexes]
            if leader == self._node.node_id:
                await self._node.partitions.confirm_leadership()
                offsets_at = self._node.partitions.offsets_at
                found = [await offsets_at(*query, committed=committed) async for query in paced(wanted)]
                async for query, offsets in paced(zip(wanted, found, strict=True)):
                    await self._node.mirrors.describe(query.topic, query.partition, offsets)
            else:
                found = await self._forward_list_offsets(leader, wanted, committed)
            for index, offsets in zip(indexes, found, strict=True):
                results[index] = offsets

        await asyncio.gather(*(ask(*part) for part in self._by_leader(queries, leader_only).items()))
        return results

    def _by_leader(self, items: Iterable[Batch | Position | OffsetQuery], leader_only: bool) -> dict[int, list[int]]:
        """What cannot be forwarded stays here, where the node says why it fails."""
        here, topics = self._node.node_id, self._node.image.topics
        may_forward = not leader_only and self._node.membership.epoch > 0
        parts: dict[int, list[int]] = defaultdict(list)
        for index, item in enumerate(items):
            leader = None
            if may_forward and (topic := topics.get(item.topic)) and 0 <= item.partition < len(topic.partitions):
                leader = topic.partitions[item.partition].leader
            parts[here if leader is None else leader].append(index)
        return parts

    def _forwarder(self, leader: int) -> ProduceForwarder:
        forwarder = self._forwarders.get(leader)
        if forwarder is None or forwarder.closed:
            forwarder = self._forwarders[leader] = ProduceForwarder(self._node, leader)
        return forwarder

    def _close_forwarders_to_fenced(self) -> None:
        for node_id in [node_id for node_id in self._forwarders if is_fenced(self._node, node_id)]:
            self._forwarders.pop(node_id).close()

    async def _forward_list_offsets(self, leader: int, queries: list[OffsetQuery], committed: bool) -> list[Offsets]:
        asked = await paced_map(lambda query: pb.OffsetQuery(**query._asdict()), queries)
        request = pb.ListOffsetsRequest(
            queries=asked, leader_only=True, isolation=messages.isolation_message(committed)
        )
        address = self._node.membership.peers.address_of(leader)
        deadline = self._node.env.now() + REPLY_SECONDS
        try:
            response = await self._node.env.network.call(address, rpc.LIST_OFFSETS, request, deadline)
        except (Fault, ConnectionError) as error:
            fault = read_fault(leader, error)
            return [Offsets(fault=fault) for _ in queries]
        return await paced_map(messages.offsets_from, response.results)
