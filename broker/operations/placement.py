"""Where replicas are and who leads them, partition by partition, as Kafka's tools ask for it.

Seeing takes describe on the cluster, and changing takes admin. In a request for many partitions, each fails alone.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.parts import check_count
from skidway.broker.security.caller import Caller
from skidway.coordinator.controller.assignments import check_target
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import Image, Partition, Topic
from skidway.wire.errors import Code, Fault

TopicPartition = tuple[str, int]
"""A topic's name and a partition's number."""


class NothingToDo(Fault):
    """There is no move to cancel, or no need for an election."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.INVALID_ARGUMENT, message)


class LogDirectory(NamedTuple):
    path: str
    total_bytes: int
    free_bytes: int
    """Both are 0 if the file system does not say."""
    is_draining: bool
    sizes: dict[TopicPartition, int]
    """The bytes of each replica."""


class PlacementOperations:
    def __init__(self, node: Node, authorizer: Authorizer, audit: AuditLog) -> None:
        self._node = node
        self._authorizer = authorizer
        self._audit = audit

    async def log_directory(self, caller: Caller, deadline: float, *, to_alter: bool = False) -> LogDirectory:
        """This broker's."""
        self._authorizer.check(caller, Action.ADMIN if to_alter else Action.DESCRIBE, Resource.CLUSTER)
        node = self._node
        await node.admin.joined(deadline)
        image, space = node.image, node.disk.space
        sizes = {
            (image.topics_by_id[log.topic_id].name, log.partition): log.size_bytes
            async for log in paced([log for log in node.logs() if log.topic_id in image.topics_by_id])
        }
        is_draining = node.node_id in image.brokers and image.brokers[node.node_id].draining
        return LogDirectory(node.config.data_dir, space.total_bytes, space.free_bytes, is_draining, sizes)

    async def moving(self, caller: Caller, deadline: float) -> list[tuple[Topic, Partition]]:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.CLUSTER)
        await self._node.admin.joined(deadline)
        return self._node.image.moving()

    async def reassign(
        self,
        caller: Caller,
        wanted: Mapping[TopicPartition, Sequence[int] | None],
        deadline: float,
        *,
        may_resize: bool = True,
    ) -> dict[TopicPartition, Fault]:
        """Starts moves to these replicas; None cancels a move. Returns the faults of the partitions that failed."""
        before = await self._current_image(caller, len(wanted), deadline)
        faults, targets = {}, {}
        async for key, nodes in paced(wanted.items()):
            try:
                _check_change(before, key, nodes, may_resize)
                targets[key] = nodes or ()
            except Fault as fault:
                faults[key] = fault.with_traceback(None)
        if not targets:
            return faults
        changes = (f"{t}/{p} to {list(nodes) or 'its old replicas'}" for (t, p), nodes in targets.items())
        with self._audit.change(caller, "move replicas", partitions=changes):
            await self._node.admin.reassign(targets, None, deadline)
        after = self._node.image
        async for key in paced([key for key, nodes in targets.items() if not nodes]):
            was, now = _partition(before, key), _partition_now(before, after, key)
            if now.target:
                why = f"too few of the old replicas of {_name(key)} are in sync, so its move goes on: start them"
                faults[key] = Fault(Code.INVALID_ASSIGNMENT, why)
            elif now.replicas != was.origin:
                faults[key] = NothingToDo(f"the move of {_name(key)} ended before it could be cancelled")
        return faults

    async def elect_leaders(
        self, caller: Caller, wanted: Collection[TopicPartition] | None, deadline: float, *, unclean: bool
    ) -> dict[TopicPartition, Fault | None]:
        """Elects preferred leaders, or forces elections. None for `wanted` stands for the partitions that need it."""

        def needs_election(partition: Partition) -> bool:
            return partition.leader is None if unclean else partition.leader != partition.replicas[0]

        before = await self._current_image(caller, len(wanted or ()), deadline)
        if wanted is None:
            wanted = [(topic.name, p.index) for topic, p in before.partitions() if needs_election(p)]
        results: dict[TopicPartition, Fault | None] = {}
        async for key in paced(wanted):
            try:
                found = _partition(before, key)
                results[key] = None if needs_election(found) else NothingToDo(f"node {found.leader} leads {_name(key)}")
            except Fault as fault:
                results[key] = fault.with_traceback(None)
        due = [key for key, fault in results.items() if fault is None]
        if not due:
            return results
        with self._audit.change(caller, "force elections" if unclean else "elect preferred leaders") as change:
            change.details["partitions"] = (f"{t}/{p}" for t, p in due if results[t, p] is None)
            await self._node.admin.elect_leaders(due, deadline, unclean=unclean)
            after = self._node.image
            async for key in paced(due):
                if needs_election(partition := _partition_now(before, after, key)):
                    results[key] = Fault(Code.NO_LEADER, _why_not_elected(key, partition, unclean))
            change.is_real = None in results.values()
        return results

    async def standing_throttle(self, caller: Caller, deadline: float) -> int | None:
        self._authorizer.check(caller, Action.DESCRIBE, Resource.CLUSTER)
        await self._node.admin.joined(deadline)
        return self._node.image.standing_throttle or None

    async def set_standing_throttle(self, caller: Caller, rate: int | None, deadline: float, *, dry_run: bool) -> None:
        """For the moves under way, and for later ones that name no throttle of their own. None removes it."""
        image = await self._current_image(caller, 0, deadline)
        if (rate or 0) != image.standing_throttle and not dry_run:
            with self._audit.change(caller, "set throttle", throttle=rate):
                await self._node.admin.set_standing_throttle(rate or 0, deadline)

    async def _current_image(self, caller: Caller, partitions: int, deadline: float) -> Image:
        self._authorizer.check(caller, Action.ADMIN, Resource.CLUSTER)
        check_count(partitions, "partitions")
        return await self._node.admin.current_image(deadline)


def _check_change(image: Image, key: TopicPartition, nodes: Sequence[int] | None, may_resize: bool) -> None:
    partition = _partition(image, key)
    if nodes is None:
        if not partition.target:
            raise NothingToDo(f"{_name(key)} is not moving, so there is nothing to cancel")
        return
    check_target(image, image.topic(key[0]), partition, nodes)
    if not may_resize and len(nodes) != len(partition.destination):
        raise Fault(
            Code.INVALID_REPLICAS,
            f"{_name(key)} has {len(partition.destination)} replica(s), and the request allows no change to "
            f"{len(nodes)}",
        )


def _why_not_elected(key: TopicPartition, partition: Partition, unclean: bool) -> str:
    if unclean:
        return f"no live replica of {_name(key)} has said what it holds: start one of {list(partition.replicas)}"
    return f"node {partition.replicas[0]}, the preferred leader of {_name(key)}, is down or not in sync"


def _partition(image: Image, key: TopicPartition) -> Partition:
    return image.topic(key[0]).partition(key[1])


def _partition_now(before: Image, after: Image, key: TopicPartition) -> Partition:
    """As it was, if its topic has been deleted since."""
    topic = before.topic(key[0])
    return after.topics_by_id.get(topic.id, topic).partition(key[1])


def _name(key: TopicPartition) -> str:
    return f"partition {key[1]} of {key[0]!r}"
