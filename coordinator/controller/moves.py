"""One partition's move to other replicas: the new ones are added first, and the old removed last.

So a move never leaves a partition with fewer replicas in sync than it had, unless it is to have fewer replicas.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from skidway.coordinator.controller.elections import with_isr, with_leader
from skidway.coordinator.metadata.image import Partition, Topic


def begin(topic: Topic, partition: Partition, target: tuple[int, ...]) -> Partition:
    if target == partition.destination:
        return partition
    added = tuple(node for node in target if node not in partition.replicas)
    moving = replace(
        partition, replicas=partition.replicas + added, origin=partition.origin or partition.replicas, target=target
    )
    # With fewer replicas to come, min.insync.replicas may be lower, and the eligible replicas then fall behind.
    return with_isr(moving, moving.isr, topic.min_isr(moving))


def finish(topic: Topic, partition: Partition, live: Collection[int]) -> Partition:
    """End the move if the new replicas are in sync."""
    if not partition.target or any(n not in partition.origin and n not in partition.isr for n in partition.target):
        return partition
    had = min(sum(node in partition.isr for node in partition.origin), len(partition.target))
    return _settle_on(topic, partition, partition.target, had, live)


def cancel(topic: Topic, partition: Partition, live: Collection[int]) -> Partition:
    """Go back to the old replicas, unless the new ones are needed to take writes."""
    if not partition.target:
        return partition
    return _settle_on(topic, partition, partition.origin, 1, live)


def _settle_on(
    topic: Topic, partition: Partition, kept: tuple[int, ...], needed_in_sync: int, live: Collection[int]
) -> Partition:
    in_sync = [node for node in kept if node in partition.isr and node in live]
    to_take_writes = min(topic.min_isr(partition), len(partition.isr))
    if partition.leader is None or len(in_sync) < max(1, needed_in_sync, to_take_writes):
        return partition
    complete = partition.isr + partition.eligible
    if sum(node in kept for node in complete) < min(topic.min_isr(partition), len(complete)):
        return partition
    crashed = tuple(node for node in partition.crashed if node in kept)
    settled = replace(partition, replicas=kept, crashed=crashed, origin=(), target=())
    settled = with_isr(settled, partition.isr, topic.min_isr(settled))
    leader = in_sync[0] if kept[0] in in_sync or partition.leader not in kept else partition.leader
    # A removed replica deletes its log, so the leader must forget how far it had come: a new epoch sees to that.
    removed = len(kept) < len(partition.replicas)
    return with_leader(settled, leader) if removed or leader != partition.leader else settled
