"""Who leads a partition and who is in sync.

The invariant: every member of `isr` and `eligible` holds every committed record. It rests on the leader, which moves
the high watermark only past what the whole in-sync set has, and not at all while that set is below min.insync.replicas.
So a replica that leaves as the set falls below the minimum misses nothing that is committed, until the set is back.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from skidway.coordinator.metadata.image import Partition

LogEnds = Mapping[int, tuple[int, int]]
"""The (last epoch, log end offset) of each live replica that has reported one."""


def with_isr(partition: Partition, members: Collection[int], min_isr: int) -> Partition:
    isr = tuple(node for node in partition.replicas if node in members)
    if len(isr) >= min_isr:
        return replace(partition, isr=isr, eligible=(), crashed=())
    complete = partition.isr + partition.eligible
    return replace(
        partition,
        isr=isr,
        eligible=tuple(node for node in partition.replicas if node in complete and node not in isr),
        crashed=tuple(node for node in partition.crashed if node not in isr),
    )


def with_leader(partition: Partition, leader: int | None) -> Partition:
    return replace(partition, leader=leader, leader_epoch=partition.leader_epoch + 1)


def without(partition: Partition, node: int, min_isr: int) -> Partition:
    """Take a node out of the in-sync set, and out of the lead. `elect` finds its successor."""
    if node not in partition.isr:
        return partition
    partition = with_isr(partition, [member for member in partition.isr if member != node], min_isr)
    return with_leader(partition, None) if partition.leader == node else partition


def after_crash(partition: Partition, node: int) -> Partition:
    """A node that is out of the in-sync set came back without having flushed, and may have lost records."""
    if node not in partition.eligible:
        return partition
    eligible = tuple(member for member in partition.eligible if member != node)
    return replace(partition, eligible=eligible, crashed=(*partition.crashed, node))


def hand_over(partition: Partition, node: int, live: Collection[int], min_isr: int) -> Partition:
    """Relieve a node that is about to stop. With nobody to take over, it leads until it has gone."""
    if partition.leader == node and not any(member in live for member in partition.isr):
        return partition
    return without(partition, node, min_isr)


def elect(partition: Partition, live: Collection[int], ends: LogEnds, min_isr: int) -> Partition:
    """Give a partition without a leader the best one that is safe, if there is one."""
    if partition.leader is not None:
        return partition
    candidate = next((node for node in partition.isr or partition.eligible if node in live), None)
    if candidate is None and not partition.isr and not partition.eligible:
        candidate = _survivor(partition, live, ends)
    if candidate is None:
        return partition
    return with_leader(with_isr(partition, partition.isr or [candidate], min_isr), candidate)


def _survivor(partition: Partition, live: Collection[int], ends: LogEnds) -> int | None:
    """Every replica that was complete has crashed: hear them all, and take the one that kept the most.

    Each held the committed records and has lost at most a tail, so the longest is complete if any is. Another replica
    may be longer with records that were never committed, so the others count only if these have nothing at all.
    """
    if len(partition.replicas) == 1:
        return partition.replicas[0] if partition.replicas[0] in live else None
    if not partition.crashed or any(node not in ends for node in partition.crashed):
        return None
    if any(ends[node][1] > 0 for node in partition.crashed):
        return _longest(partition, partition.crashed, ends)
    if any(node in live and node not in ends for node in partition.replicas):
        return None
    return _longest(partition, ends, ends)


def _longest(partition: Partition, candidates: Collection[int], ends: LogEnds) -> int:
    return max((node for node in partition.replicas if node in candidates), key=ends.__getitem__)


def force(partition: Partition, ends: LogEnds) -> Partition:
    """Elect the longest live replica. Those waited for will cut their logs to match, so they lose their standing."""
    leader = _longest(partition, ends, ends)
    return with_leader(replace(partition, isr=(leader,), eligible=(), crashed=()), leader)


def prefer(partition: Partition, live: Collection[int]) -> Partition:
    first = partition.replicas[0]
    if partition.leader != first and first in partition.isr and first in live:
        return with_leader(partition, first)
    return partition


def change_isr(
    partition: Partition, isr: Collection[int], joiners: Mapping[int, int], live_epochs: Mapping[int, int], min_isr: int
) -> Partition:
    """Answer the leader's proposal, made at the current partition epoch.

    A refusal raises the epoch too. That ends the proposal for good, late copies included, so the leader never has to
    guess whether a replica that it asked for may yet be added.
    """
    allowed = partition.leader in isr and all(
        node in partition.isr or (node in partition.replicas and joiners.get(node) == live_epochs.get(node, -1))
        for node in isr
    )
    changed = with_isr(partition, isr, min_isr) if allowed else partition
    return replace(changed, partition_epoch=partition.partition_epoch + 1)


def release_for_repair(partition: Partition, node: int, sound: Collection[int], min_isr: int) -> Partition:
    """Let a damaged replica drop records and copy them again, provided that a sound one is complete.

    An eligible one will do: it may never get in sync by itself, if the damage lies in what it has yet to copy.
    The new leader epoch makes the leader forget how far the replica had come.
    """
    if not any(member in sound for member in partition.isr + partition.eligible):
        return partition
    partition = without(partition, node, min_isr)
    return replace(
        with_leader(partition, partition.leader),
        eligible=tuple(member for member in partition.eligible if member != node),
        crashed=tuple(member for member in partition.crashed if member != node),
    )
