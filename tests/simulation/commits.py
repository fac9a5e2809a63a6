"""What the groups have been promised: no confirmed commit is lost, and no member commits a partition that has moved on.

Each commit stores a number drawn when it reaches a broker, so a later commit always stores a higher one.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import TYPE_CHECKING

from skidway.broker.node.node import Node
from skidway.coordinator.groups import Assignment, Heartbeat, Offset, Partition
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.wire.errors import Fault
from skidway.wire.partitioner import partition_for_key
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Violation

if TYPE_CHECKING:
    from tests.simulation.checker import Checker


class CommitLedger:
    """Its methods stand in for the node's own, and run on the node."""

    def __init__(self, checker: Checker) -> None:
        self.confirmed = 0
        self._checker = checker
        self._values = itertools.count(1)
        self._possible: dict[tuple[str, Partition], set[int]] = defaultdict(set)
        self._promised: dict[tuple[str, Partition], list[tuple[int, float]]] = defaultdict(list)
        self._owners: dict[tuple[str, Partition], tuple[int, str]] = {}

    def ledger_of(self, group: str) -> Ledger:
        topic = self._checker.image.topics[COMMITS_TOPIC]
        return self._checker.ledgers[topic.id, partition_for_key(group.encode(), len(topic.partitions))]

    async def heartbeat(self, node: Node, beat: Heartbeat, deadline: float) -> Assignment:
        assignment = await node.groups.heartbeat(beat, 0, deadline)
        for assigned in assignment.partitions:
            key = (beat.group, Partition(assigned.topic_id, assigned.partition))
            self._owners[key] = max(self._owners.get(key, (0, "")), (assignment.epoch, beat.member_id))
        return assignment

    async def commit(self, node: Node, group: str, member: str, epoch: int, topic: str, partition: Partition) -> int:
        key, value = (group, partition), next(self._values)
        owner_epoch, owner = self._owners.get(key, (0, member))
        leader_epoch = self._leader_epoch(node, group)
        self._possible[key].add(value)
        offset = Offset(topic, partition.number, value, partition.topic_id)
        try:
            await node.groups.commit(group, member, epoch, [offset], deadline=node.env.now() + 2, whole=True)
        except Fault as fault:
            if not fault.code.outcome_unknown:
                self._possible[key].remove(value)
            raise
        ledger = self.ledger_of(group)
        self.confirmed += 1
        if ledger.exposure.is_promised(leader_epoch):
            self._promised[key].append((value, node.env.now()))
        if member and owner != member and owner_epoch > epoch and not ledger.exposure.was_breached:
            raise Violation("two owners", f"{member} committed {key} in epoch {epoch}; {owner} had it in {owner_epoch}")
        return value

    async def read(self, node: Node, group: str, deadline: float) -> dict[Partition, int]:
        began_at = node.env.now()
        found = {Partition(o.topic_id, o.partition): o.offset for o in await node.groups.commits(group, deadline)}
        for partition, value in found.items():
            if value not in self._possible[group, partition]:
                raise Violation("foreign commit", f"group {group} has {value} for {partition}, which it never stored")
        for (name, partition), promises in self._promised.items():
            due = max((value for value, at in promises if at < began_at), default=0)
            exists = partition.topic_id in self._checker.image.topics_by_id
            if name == group and exists and found.get(partition, 0) < due:
                raise Violation("lost commit", f"group {group} has {found.get(partition)} after {due}: {partition}")
        return found

    def forfeit(self, ledger: Ledger, since: float) -> None:
        for (group, _), promises in self._promised.items():
            if self.ledger_of(group) is ledger:
                promises[:] = [(value, at) for value, at in promises if at < since]

    def _leader_epoch(self, node: Node, group: str) -> int:
        topic = node.image.topics.get(COMMITS_TOPIC)
        return -1 if topic is None else topic.partitions[self.ledger_of(group).index].leader_epoch
