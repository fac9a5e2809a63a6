"""Watches every node from outside, and keeps a ledger for each partition. It changes nothing that it looks at."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.node import Node
from skidway.coordinator.metadata.image import Image, PartitionKey
from skidway.wire.batch import iter_batches
from skidway.wire.errors import Code, Fault
from tests.simulation.commits import CommitLedger
from tests.simulation.exposure import FLUSH_SLACK_SECONDS, Blow
from tests.simulation.ledger import Ledger, Stored
from tests.simulation.loop import Violation
from tests.simulation.machine import Machine

if TYPE_CHECKING:
    from tests.simulation.cluster import Cluster


class Checker:
    def __init__(self, cluster: Cluster) -> None:
        self.image = Image()
        """The newest that any node has put in force."""
        self.ledgers: dict[PartitionKey, Ledger] = {}
        self.commits = CommitLedger(self)
        self._cluster = cluster
        self._node_watchers: list[Callable[[Node], None]] = []
        self._ledger_watchers: list[Callable[[Ledger], None]] = []
        self._images: dict[int, Image] = {}
        self._leaders: dict[tuple[PartitionKey, int], LeaderReplica] = {}
        self._processes: dict[int, list[str]] = {}
        self._producer_ids: set[int] = set()

    def live_ledgers(self) -> list[Ledger]:
        return [self.ledgers[topic.id, partition.index] for topic, partition in self.image.partitions()]

    def watch(self, machine: Machine, node: Node) -> None:
        self._processes.setdefault(machine.node_id, []).append(node.membership.peers.incarnation)
        node.on_image(partial(self._guard, self._saw_image, node))
        for watcher in self._node_watchers:
            watcher(node)

    def watch_nodes(self, watcher: Callable[[Node], None]) -> None:
        """Calls it with each node that runs now or starts later."""
        self._node_watchers.append(watcher)
        for machine in self._cluster.machines.values():
            if machine.node is not None:
                watcher(machine.node)

    def watch_ledgers(self, watcher: Callable[[Ledger], None]) -> None:
        """Calls it with each ledger that exists now or is made later."""
        self._ledger_watchers.append(watcher)
        for ledger in self.ledgers.values():
            watcher(ledger)

    def saw_producer_id(self, producer_id: int) -> None:
        if producer_id in self._producer_ids:
            raise Violation("producer id reused", f"{producer_id} was handed out twice")
        self._producer_ids.add(producer_id)

    def saw_deletion(self, ledger: Ledger, start_offset: int) -> None:
        ledger.deleted_below = max(ledger.deleted_below, start_offset)
        self._guard(self._check_electable, ledger)

    def has_three_voting_replicas(self, ledger: Ledger) -> bool:
        """Every commit then involves one of any majority of the voters, so a replaced leader always hears of it."""
        usual = "min.insync.replicas" not in ledger.topic.overrides and not ledger.exposure.was_breached
        return usual and len(self.replicas(ledger)) == len(self._cluster.voters) == len(self._cluster.machines) == 3

    # Faults.

    def exposed_to_power_cut(self, nodes) -> list[Ledger]:
        return [ledger for ledger in self.held_by(nodes) if ledger.topic.config.flush_messages > 1]

    def held_by(self, nodes) -> list[Ledger]:
        return [ledger for ledger in self.ledgers.values() if any(node in self.replicas(ledger) for node in nodes)]

    def replicas(self, ledger: Ledger) -> tuple[int, ...]:
        return ledger.topic.partitions[ledger.index].replicas

    def power_cut(self, machine: Machine) -> None:
        for ledger in self.exposed_to_power_cut([machine.node_id]):
            flush_seconds = ledger.topic.config.flush_ms / 1000 + FLUSH_SLACK_SECONDS
            self._strike(ledger, machine, machine.flushing_until - flush_seconds)

    def disk_lost(self, machine: Machine) -> None:
        for ledger in self.held_by([machine.node_id]):
            self._strike(ledger, machine, -math.inf)

    def log_damaged(self, machine: Machine, key: PartitionKey) -> None:
        # Damage can lie unnoticed in a replica that is in sync, so nothing shows when it is over.
        self._strike(self.ledgers[key], machine, -math.inf, heals=False)

    def _strike(self, ledger: Ledger, machine: Machine, spared_before: float, *, heals: bool = True) -> None:
        blow = Blow(spared_before, heals, frozenset({"", *self._processes.get(machine.node_id, ())}))
        self._forfeit(ledger, ledger.exposure.strike(machine.node_id, blow))

    def _forfeit(self, ledger: Ledger, since: float) -> None:
        if since < math.inf:
            ledger.forfeit(since)
            self.commits.forfeit(ledger, since)

    # Logs.

    def audit(self, machine: Machine, ledger: Ledger) -> list[Stored] | None:
        """Checks a replica's records below its own watermark, and returns them. None if it reports damage."""
        log = machine.logs[ledger.key]
        offset, stored = log.start_offset, []
        while offset < log.high_watermark:
            try:
                batches = machine.read_log(ledger.key, offset, log.high_watermark)
            except Fault as fault:
                if fault.code is not Code.LOG_DAMAGED:
                    raise
                if not ledger.exposure.has_damage:
                    raise Violation("damage", f"{ledger} on node {machine.node_id}: {fault}") from None
                return None
            if not batches:
                break
            if ledger.is_plain:
                stored += ledger.saw_read(batches, offset, f"is below the watermark of node {machine.node_id}")
            offset = max(header.next_offset for _, header in iter_batches(batches))
        return stored

    def check_replicas(self) -> bool:
        """For a cluster at rest. Returns False if it met damage, which the cluster must first be left to repair."""
        for ledger in self.live_ledgers():
            machines = [self._cluster.machines[node] for node in self.replicas(ledger)]
            copies = {machine: self.audit(machine, ledger) for machine in machines}
            if None in copies.values():
                return False
            shared_from = max(machine.logs[ledger.key].start_offset for machine in machines)
            views = []
            for machine, stored in copies.items():
                ledger.check_complete(stored, machine.logs[ledger.key].start_offset, f"node {machine.node_id}")
                views.append(_comparable(ledger, [entry for entry in stored if entry.offset >= shared_from]))
            if any(view != views[0] for view in views):
                raise Violation("replicas differ", f"{ledger} on nodes {self.replicas(ledger)}: {views}")
        return True

    # Metadata and leaders.

    def _guard(self, check, *arguments) -> None:
        try:
            check(*arguments)
        except Exception as error:
            self._cluster.scheduler.fail(error)

    def _saw_image(self, node: Node) -> None:
        if node.image.feature_level > node.membership.peers.known_level:
            raise Violation("early feature", f"node {node.node_id} got metadata of a level that it does not know")
        self._follow(node.image)
        for key, leader in node.replicas.leaders.items():
            known = self._leaders.get((key, leader.epoch))
            if known is None:
                self._leaders[key, leader.epoch] = leader
                leader.watchers[partial(self._guard, self._saw_watermark, node, leader)] = None
                self._saw_watermark(node, leader)  # A lone replica moves it as it takes office.
            elif known is not leader:
                raise Violation("two leaders", f"node {node.node_id} is the second to lead {leader.name} in its epoch")

    def _follow(self, image: Image) -> None:
        known = self._images.setdefault(image.version, image)
        if (known is not image and known != image) or self.image.cluster_id not in ("", image.cluster_id):
            raise Violation("metadata differs", f"version {image.version} is both {known} and {image}")
        if image.version <= self.image.version:
            return
        before, self.image = self.image, image
        if image.feature_level < before.feature_level:
            raise Violation("metadata differs", f"the feature level fell in version {image.version}")
        if image.feature_level > before.feature_level:
            for machine in self._cluster.machines.values():
                if machine.known_level < image.feature_level:
                    raise Violation("early feature", f"the feature level rose before {machine} was upgraded")
        for topic, partition in image.partitions():
            ledger = self.ledgers.get((topic.id, partition.index))
            if ledger is None:
                ledger = Ledger(topic, partition, self._cluster.scheduler.world.time)
                self.ledgers[ledger.key] = ledger
                for watcher in self._ledger_watchers:
                    watcher(ledger)
            if ledger.topic.partitions[ledger.index] != partition or topic.id not in before.topics_by_id:
                self._cluster.note(f"version {image.version}: {ledger} is {partition}")
            ledger.topic = topic
            self._forfeit(ledger, ledger.exposure.follow(image, topic, partition))
            self._check_electable(ledger)

    def _saw_watermark(self, node: Node, leader: LeaderReplica) -> None:
        if not leader.resigned:
            if node.image.version > self.image.version:  # A watermark can move while an image is being applied.
                self._follow(node.image)
            ledger = self.ledgers[leader.key]
            ledger.saw_watermark(leader.epoch, leader.log.high_watermark)
            self._check_electable(ledger)

    def _check_electable(self, ledger: Ledger) -> None:
        """Whoever the controller may elect without asking must have all that is committed."""
        if ledger.topic.id not in self.image.topics_by_id:
            return
        partition, watermark = ledger.topic.partitions[ledger.index], ledger.watermark()
        for node_id in partition.isr + partition.eligible:
            machine = self._cluster.machines[node_id]
            log = machine.logs.get(ledger.key)
            registered = self.image.brokers[node_id].incarnation
            if not log or registered != machine.node.membership.peers.incarnation:
                continue
            if log.start_offset < ledger.deleted_below and not ledger.exposure.was_breached:
                raise Violation(
                    "deleted record",
                    f"{ledger}: node {node_id} can be elected and starts at {log.start_offset}, "
                    f"but all below {ledger.deleted_below} was deleted",
                )
            if log.end_offset < watermark:
                raise Violation(
                    "incomplete replica",
                    f"{ledger}: node {node_id} can be elected and ends at {log.end_offset}, "
                    f"but the watermark has been at {watermark}",
                )


def _comparable(ledger: Ledger, stored: list[Stored]) -> object:
    """Replicas compact at their own pace, so of a compacted log only the keys' last values can be compared."""
    if not ledger.topic.config.compacts:
        return [(offset, record.name, epoch) for offset, record, epoch in stored]
    newest = {entry.record.key: entry for entry in stored}
    return {key: (entry.offset, entry.record.name) for key, entry in newest.items() if not entry.record.is_tombstone}
