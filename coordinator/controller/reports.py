"""What the brokers' latest heartbeats say about each partition, and what follows from it."""

from __future__ import annotations

from collections import defaultdict

from skidway.coordinator.controller import elections, moves
from skidway.coordinator.controller.sessions import Sessions
from skidway.coordinator.metadata.image import Image, Partition, PartitionKey, Topic
from skidway.internal.v1 import peer_pb2 as pb


class Reports:
    """Only the registered process of a broker is heeded, and each report only at the epoch that it names."""

    def __init__(self, image: Image, sessions: Sessions) -> None:
        self._live = image.live_epochs
        self._proposals: dict[tuple[PartitionKey, int | None], pb.IsrProposal] = {}
        self._ends: dict[PartitionKey, dict[int, pb.LogEnd]] = defaultdict(dict)
        self._damage: dict[PartitionKey, dict[int, int]] = defaultdict(dict)
        for node, broker in image.brokers.items():
            session = sessions.get(node)
            if session is None or session.incarnation != broker.incarnation:
                continue
            for proposal in session.status.proposals:
                self._proposals[(proposal.topic_id, proposal.partition), node] = proposal
            for end in session.status.log_ends:
                self._ends[end.topic_id, end.partition][node] = end
            for damage in session.status.damage:
                self._damage[damage.topic_id, damage.partition][node] = damage.leader_epoch

    def __bool__(self) -> bool:
        return bool(self._proposals or self._ends or self._damage)

    def log_ends(self, topic: Topic, partition: Partition) -> elections.LogEnds:
        return {
            node: (end.last_epoch, end.end_offset)
            for node, end in self._ends.get((topic.id, partition.index), {}).items()
            if node in self._live and node in partition.replicas and end.leader_epoch == partition.leader_epoch
        }

    def settle(self, topic: Topic, partition: Partition) -> Partition:
        key = (topic.id, partition.index)
        min_isr = topic.min_isr(partition)
        proposal = self._proposals.get((key, partition.leader))
        if proposal is not None and proposal.partition_epoch == partition.partition_epoch:
            partition = elections.change_isr(partition, proposal.isr, proposal.joiner_epochs, self._live, min_isr)
        damaged = self._damage.get(key, {})
        sound = [node for node in self._live if node not in damaged] if damaged else self._live
        for node, leader_epoch in damaged.items():
            if leader_epoch == partition.leader_epoch:
                partition = elections.release_for_repair(partition, node, sound, min_isr)
        if partition.leader is None:
            ends = self.log_ends(topic, partition)
            partition = elections.elect(partition, sound, ends, min_isr)
            partition = elections.elect(partition, self._live, ends, min_isr)
        return partition

    def finish_move(self, topic: Topic, partition: Partition) -> Partition:
        """Not while a replica is damaged: one that is about to go may hold the only good copy."""
        if self._damage.get((topic.id, partition.index), {}).keys() & set(partition.target):
            return partition
        return moves.finish(topic, partition, self._live)

    def prefer(self, topic: Topic, partition: Partition) -> Partition:
        if partition.replicas[0] in self._damage.get((topic.id, partition.index), {}):
            return partition
        return elections.prefer(partition, self._live)
