"""Whether the faults dealt to one partition are within the guarantee, and if not, which records it gives up.

This is worked out from the faults and the in-sync sets alone, never from what was or was not lost.

A replica is *struck* by a lost disk or a damaged log, and by a power cut unless the topic has flush.messages=1. It
stays so until a later process of its node is in sync. Up to min.insync.replicas - 1 may be struck at once. One more is
a *breach*: power cuts may then take what was not yet due to be flushed, and the other blows may take everything.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from skidway.coordinator.metadata.image import Image, Partition, Topic

FLUSH_SLACK_SECONDS = 0.1


class Blow(NamedTuple):
    spared_before: float
    """What the replica had at this time, it still has."""
    heals: bool
    dead_processes: frozenset[str]


class Exposure:
    def __init__(self, topic: Topic, partition: Partition) -> None:
        self.struck: dict[int, Blow] = {}
        self.tolerated = topic.min_isr(partition) - 1
        self.in_breach = False
        self.breaches: list[int] = []
        """For each that is over, the leader epoch in which it ended."""

    @property
    def was_breached(self) -> bool:
        return self.in_breach or bool(self.breaches)

    @property
    def has_damage(self) -> bool:
        return any(not blow.heals for blow in self.struck.values())

    def would_breach(self, nodes) -> bool:
        return len({*self.struck, *nodes}) > self.tolerated

    def strike(self, node: int, blow: Blow) -> float:
        """Returns the time from which on what was committed is no longer promised; infinity if all of it is."""
        earlier = self.struck.get(node, blow)
        self.struck[node] = Blow(
            min(blow.spared_before, earlier.spared_before), blow.heals and earlier.heals, blow.dead_processes
        )
        return self._forfeit()

    def follow(self, image: Image, topic: Topic, partition: Partition) -> float:
        """Takes in newer metadata, and returns the same as `strike`."""
        # A higher minimum protects nothing until that many replicas are in sync.
        minimum = topic.min_isr(partition)
        if len(partition.isr) >= minimum or minimum <= self.tolerated:
            self.tolerated = minimum - 1
        for node in partition.isr:
            blow = self.struck.get(node)
            if blow is not None and blow.heals and image.brokers[node].incarnation not in blow.dead_processes:
                del self.struck[node]
        if len(partition.isr) >= minimum:  # A replica that was moved away has been replaced.
            self.struck = {node: blow for node, blow in self.struck.items() if node in partition.replicas}
        if self.in_breach and len(self.struck) <= self.tolerated:
            self.in_breach = False
            self.breaches.append(partition.leader_epoch)
        return self._forfeit()

    def is_promised(self, epoch: int) -> bool:
        """Whether something of this leader epoch, seen to be committed now, must be kept."""
        return not self.in_breach and (not self.breaches or epoch >= self.breaches[-1])

    def separates(self, epoch: int, later_epoch: int) -> bool:
        """Whether offsets may have been used again between the two."""
        return any(epoch < ended <= later_epoch for ended in self.breaches)

    def _forfeit(self) -> float:
        if len(self.struck) <= self.tolerated:
            return math.inf
        self.in_breach = True
        return min(blow.spared_before for blow in self.struck.values())
