"""What this node's partitions and groups do for transactions: take their outcomes, and say which they wait for.

A marker is written only if its number is later than the producer's last in that partition. So one that is late or
repeated cannot end the next transaction, and succeeds once the marker that is there has been replicated.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import structlog

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.pacing import paced
from skidway.broker.node.transactions.peers import TransactionPeers
from skidway.broker.node.writes import Acks, Write, settle
from skidway.coordinator.groups import Verification
from skidway.coordinator.transactions import Outcome, Participant
from skidway.wire.batch import read_header
from skidway.wire.errors import Code, Fault
from skidway.wire.markers import Marker, is_later, marker_batch

if TYPE_CHECKING:
    from skidway.broker.node.node import Node

log = structlog.get_logger()


class Unfinished(NamedTuple):
    """A transaction that one partition or group waits for. No later one is equal to it."""

    participant: Participant
    producer_id: int
    epoch: int
    opened_ms: int
    first_offset: int | None = None
    """In a partition."""
    number: int = 0
    """In a group."""


class Participants:
    def __init__(self, node: Node, peers: TransactionPeers) -> None:
        self._node = node
        self._peers = peers

    async def write_markers(
        self, outcome: Outcome, participants: Sequence[Participant], deadline: float
    ) -> tuple[list[Participant], Fault | None]:
        """Returns those that have replicated the outcome, and why another has not."""
        partitions = [each for each in participants if not each.group]
        groups = [each for each in participants if each.group]
        writes = [self._write_marker(each, outcome) async for each in paced(partitions)]
        transaction = Verification(outcome.producer_id, outcome.epoch, outcome.number)

        async def tell(group: str) -> Fault | None:
            try:
                await self._node.groups.end_transaction(group, transaction, outcome.committed, deadline)
            except Fault as fault:
                return fault
            return None

        told = await asyncio.gather(*(tell(each.group) for each in groups)) if groups else []
        await settle(writes, deadline)
        faults = dict(zip([*partitions, *groups], [*(write.fault for write in writes), *told], strict=True))
        return [each for each, fault in faults.items() if fault is None], next(filter(None, faults.values()), None)

    def unfinished(self) -> list[Unfinished]:
        found = [
            Unfinished(Participant(*key), producer_id, opened.epoch, opened.opened_ms, opened.first_offset)
            for key, leader in self._node.replicas.leaders.items()
            for producer_id, opened in leader.log.state.transactions.open.items()
        ]
        return found + [
            Unfinished(Participant(group=group), producer_id, epoch, opened_ms, number=number)
            for group, (producer_id, epoch, number), opened_ms in self._node.groups.open_transactions()
        ]

    async def with_owners(self, some: Sequence[Unfinished], deadline: float) -> dict[Unfinished, str]:
        """Those that are still unfinished, each with the transactional id that will end it; empty if it hangs."""
        if not some:
            return {}
        owners = await self._peers.find_owners([(each.producer_id, each.participant) for each in some], deadline)
        ownerless = {each.participant for each, owner in zip(some, owners, strict=True) if not owner}
        await self._confirm_roles(sorted(ownerless), deadline)
        still = set(self.unfinished())
        return {each: owner for each, owner in zip(some, owners, strict=True) if each in still}

    async def abort_hanging(self, participant: Participant, producer_id: int, deadline: float) -> bool:
        """False if the producer has no transaction open there."""
        node = self._node
        if participant.group:
            await node.groups.commits(participant.group, deadline)  # Raises unless this node coordinates it.
        else:
            self._leader(participant)
        found = [
            each for each in self.unfinished() if (each.participant, each.producer_id) == (participant, producer_id)
        ]
        for hanging, owner in (await self.with_owners(found, deadline)).items():
            if owner:
                raise Fault(
                    Code.INVALID_TRANSACTION_STATE,
                    f"this transaction does not hang, since the coordinator of {owner!r} is going to end it: abort it "
                    "by that transactional id",
                )
            if participant.group:
                transaction = Verification(producer_id, hanging.epoch, hanging.number)
                await node.groups.end_transaction(participant.group, transaction, False, deadline)
            else:
                leader = self._leader(participant)
                last = leader.log.state.transactions.markers.get(producer_id)
                marker = Marker(False, last.number if last else 0)  # It must not pass for one of the coordinator's.
                await self._append(leader, producer_id, hanging.epoch, marker).wait(deadline)
            return True
        return False

    async def _confirm_roles(self, participants: Sequence[Participant], deadline: float) -> None:
        """A node that was replaced without knowing it has missed the outcomes that went to its successor."""
        partitions, asked_at = self._node.partitions, self._node.env.now()
        for participant in participants:
            if participant.group:
                await self._node.groups.commits(participant.group, deadline)
                continue
            await partitions.confirm_leadership(asked_at)
            if partitions.may_be_replaced(leader := self._leader(participant)):
                raise Fault(Code.UNAVAILABLE, f"another node may lead {leader.name} by now: try again")

    def _write_marker(self, participant: Participant, outcome: Outcome) -> Write:
        try:
            leader = self._leader(participant)
            if leader.topic.is_mirrored:
                if self._node.partitions.may_be_replaced(leader):  # Its successor may have been promoted.
                    raise Fault(Code.UNAVAILABLE, f"another node may lead {leader.name} by now: try again")
                # It has refused the records, and a marker would take one of the source's offsets.
                return leader.replication_of(-1)
            transactions = leader.log.state.transactions
            last, opened = transactions.markers.get(outcome.producer_id), transactions.open.get(outcome.producer_id)
            if last is not None and not is_later(outcome.number, last.number):
                return leader.replication_of(last.offset)
            if opened is not None and opened.epoch > outcome.epoch:
                return leader.replication_of(opened.first_offset)
            hangs = opened is not None and opened.epoch < outcome.epoch
            if hangs:
                log.warning("aborting a hanging transaction", partition=leader.name, producer_id=outcome.producer_id)
            marker = Marker(outcome.committed and not hangs, outcome.number)
            return self._append(leader, outcome.producer_id, outcome.marker_epoch, marker)
        except Fault as fault:
            return Write.refused(fault)

    def _append(self, leader: LeaderReplica, producer_id: int, epoch: int, marker: Marker) -> Write:
        batch = marker_batch(producer_id, epoch, marker, self._node.env.wall_ms())
        return leader.append(batch, read_header(batch), Acks.ALL)

    def _leader(self, participant: Participant) -> LeaderReplica:
        topic = self._node.image.topics_by_id.get(participant.topic_id)
        if topic is None:
            raise Fault(Code.NOT_LEADER, f"node {self._node.node_id} knows no topic with id {participant.topic_id}")
        return self._node.partitions.leader(topic.name, participant.partition, topic.id)
