"""Transactions as Kafka's protocols see them. Their clients find the coordinator themselves, so nothing is forwarded.

The permissions are those of `transactions.py`. `connection` numbers a V1 producer's connection, as `Shard` explains.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced, paced_map
from skidway.broker.node.transactions.verification import VERIFY_SECONDS
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.classic_groups import ClassicGroupOperations
from skidway.broker.operations.parts import with_refusals, without
from skidway.broker.operations.placement import TopicPartition
from skidway.broker.security.caller import Caller
from skidway.coordinator.groups import Offset, Verification
from skidway.coordinator.groups.classic_model import MemberIdentity
from skidway.coordinator.groups.patterns import matching
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Broker
from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.coordinator.transactions import (
    Participant,
    Producer,
    Protocol,
    Transaction,
    TransactionView,
    check_transactional_id,
)
from skidway.wire.errors import Code, Fault


class ProducerView(NamedTuple):
    """What one partition knows of a producer. -1 stands for none."""

    producer_id: int
    epoch: int
    last_sequence: int
    last_write_ms: int
    last_transaction_number: int
    open_from: int


class KafkaTransactionOperations:
    def __init__(self, node: Node, authorizer: Authorizer, audit: AuditLog, groups: ClassicGroupOperations) -> None:
        self._audit = audit
        self._node = node
        self._coordinator = node.transactions.coordinator
        self._authorizer = authorizer
        self._groups = groups
        self._when_loaded = groups.when_loaded

    async def find_coordinator(self, caller: Caller, transactional_id: str, deadline: float) -> Broker:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.TRANSACTIONAL_ID, transactional_id)
        node_id = await self._coordinator.find(transactional_id, deadline)
        return self._node.image.brokers[node_id]

    async def init(
        self, caller: Caller, name: str, timeout_ms: int, claimed: Producer | None, connection: int, deadline: float
    ) -> Transaction:
        await self._admit(caller, Action.WRITE, name, deadline)
        init = partial(self._coordinator.init, name, timeout_ms, deadline, claimed=claimed, connection=connection)
        return await self._when_loaded(init)

    async def add_partitions(
        self,
        caller: Caller,
        transaction: Transaction,
        partitions: Sequence[TopicPartition],
        connection: int,
        deadline: float,
        *,
        verify_only: bool = False,
    ) -> dict[int, Fault]:
        """Returns the refusals, by index. If there is any, none of the partitions is added."""
        await self._admit(caller, Action.WRITE, transaction.transactional_id, deadline)
        refusals = await self._authorizer.topic_denials(caller, Action.WRITE, (topic for topic, _ in partitions))
        participants = []
        async for index, (name, number) in paced(enumerate(partitions)):
            try:
                if is_internal(name):
                    raise Fault(Code.UNKNOWN_TOPIC, f"only Skidway itself writes to {name[:300]!r}")
                participants.append(Participant(self._node.partitions.locate(name, number)[0].id, number))
            except Fault as fault:
                refusals.setdefault(index, fault.with_traceback(None))
        if refusals:
            return refusals
        asked = transaction, frozenset(participants), deadline
        if not verify_only:
            await self._when_loaded(partial(self._coordinator.enlist, *asked, connection=connection))
            return {}
        strangers = (await self._when_loaded(partial(self._coordinator.verify, *asked))).strangers
        stranger = Fault(Code.INVALID_TRANSACTION_STATE, "the partition is not part of an open transaction")
        return {index: stranger for index, participant in enumerate(participants) if participant in strangers}

    async def add_group(
        self, caller: Caller, transaction: Transaction, group: str, connection: int, deadline: float
    ) -> None:
        await self._admit(caller, Action.WRITE, transaction.transactional_id, deadline)
        await self._groups.admit(caller, Action.READ, group, deadline)
        asked = transaction, frozenset([Participant(group=group)]), deadline
        await self._when_loaded(partial(self._coordinator.enlist, *asked, connection=connection))

    async def commit_offsets(
        self,
        caller: Caller,
        transaction: Transaction,
        protocol: Protocol,
        member: MemberIdentity,
        offsets: Sequence[Offset],
        deadline: float,
    ) -> list[Fault | None]:
        """At the group's coordinator."""
        node, name = self._node, transaction.transactional_id
        await self._admit(caller, Action.WRITE, name, deadline)
        await self._groups.admit(caller, Action.READ, member.group, deadline)
        refusals = await self._authorizer.topic_denials(caller, Action.READ, (offset.topic for offset in offsets))
        if len(refusals) == len(offsets):
            return list(refusals.values())
        verified = await node.transactions.peers.verify(
            transaction,
            frozenset([Participant(group=member.group)]),
            protocol,
            min(deadline, node.env.now() + VERIFY_SECONDS),
        )
        if verified.strangers:
            raise Fault(
                Code.INVALID_TRANSACTION_STATE, f"group {member.group!r} is not part of an open transaction of {name!r}"
            )
        verification = Verification(transaction.producer_id, transaction.epoch, verified.number)
        allowed = without(offsets, refusals)
        stage = partial(node.groups.classic.stage, verification, member, allowed, deadline)
        if member.generation >= 0 or member.member_id or member.instance_id:
            results = await self._when_loaded(stage)
        else:
            with self._audit.outside_commit(caller, member.group, allowed) as change:
                results = await self._when_loaded(stage)
                change.is_real &= None in results
        return await with_refusals(results, refusals, lambda fault: fault)

    async def end(
        self,
        caller: Caller,
        transaction: Transaction,
        commit: bool,
        protocol: Protocol,
        connection: int,
        deadline: float,
    ) -> Transaction:
        await self._admit(caller, Action.WRITE, transaction.transactional_id, deadline)
        end = partial(self._coordinator.end, transaction, commit, protocol, deadline, connection=connection)
        return await self._when_loaded(end)

    async def describe(
        self, caller: Caller, name: str, deadline: float
    ) -> tuple[TransactionView, int | None, list[TopicPartition]]:
        """With the time at which its unfinished transaction was opened, and the partitions that the caller may see."""
        await self._admit(caller, Action.DESCRIBE, name, deadline)
        view = await self._when_loaded(partial(self._coordinator.describe, name, deadline))
        topics = self._node.image.topics_by_id
        named = [(topics[p.topic_id].name, p.partition) for p in view.participants if p.topic_id in topics]
        seen = [each async for each in paced(sorted(named)) if self._authorizer.sees_topic(caller, each[0])]
        return view, None if view.age_ms is None else self._node.env.wall_ms() - view.age_ms, seen

    async def list_ids(self, caller: Caller, pattern: str | None, deadline: float) -> list[TransactionView]:
        """Those that this node coordinates, that the caller may see, and that the regular expression matches."""
        await self._node.admin.joined(deadline)
        shards = await self._when_loaded(partial(self._coordinator.views, deadline))
        may_see = partial(self._authorizer.allows, caller, Action.DESCRIBE, Resource.TRANSACTIONAL_ID)
        views = {view.transaction.transactional_id: view async for view in paced(chain.from_iterable(shards.values()))}
        names: Sequence[str] = [name async for name in paced(views) if may_see(name)]
        if pattern:
            names = await self._node.compute(partial(matching, pattern, names))
        return [views[name] for name in names]

    async def producers(self, caller: Caller, topic: str, partition: int) -> list[ProducerView]:
        """At the partition's leader."""
        self._authorizer.check(caller, Action.READ, Resource.TOPIC, topic)
        state = self._node.partitions.leader(topic, partition).log.state
        latest, transactions = state.producers.latest(), state.transactions

        def view(producer_id: int) -> ProducerView:
            written = latest[producer_id]
            marker, opened = transactions.markers.get(producer_id), transactions.open.get(producer_id)
            return ProducerView(
                producer_id,
                written.epoch,
                (written.first_sequence + written.last_offset_delta) % 2**31,
                written.arrived_ms,
                -1 if marker is None else marker.number,
                -1 if opened is None else opened.first_offset,
            )

        return await paced_map(view, latest)

    async def _admit(self, caller: Caller, action: Action, name: str, deadline: float) -> None:
        self._authorizer.check(caller, action, Resource.TRANSACTIONAL_ID, name)
        check_transactional_id(name)
        # The broker that named this one as the coordinator may have heard of the new transactions topic first.
        await self._node.admin.ensure_internal_topic(TRANSACTIONS_TOPIC, deadline)
