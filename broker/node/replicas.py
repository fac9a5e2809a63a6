"""Makes this node's logs, leaders and fetchers what the metadata says they should be.

It is all done in one step of the event loop, so a log is never written as a leader's and a follower's at once.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from skidway.broker.node.environment import Environment
from skidway.broker.node.fetcher import Fetcher, Followed
from skidway.broker.node.follower_sessions import FollowerSessions
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.membership import Membership
from skidway.broker.node.waiting import Tasks
from skidway.broker.replication.disk_standing import Condition
from skidway.broker.replication.recent_batches import RecentAllowance
from skidway.broker.storage.log import Log
from skidway.broker.storage.store import LogStore
from skidway.coordinator.metadata.image import BrokerState, Image, Partition, PartitionKey, Topic
from skidway.internal.v1 import peer_pb2 as pb

_TICK_SECONDS = 0.5


class Replicas:
    _store: LogStore

    def __init__(self, node_id: int, env: Environment, membership: Membership, tasks: Tasks) -> None:
        self.leaders: dict[PartitionKey, LeaderReplica] = {}
        self.has_caught_up = False
        """Being fenced or stepping aside ends it. Lag does not, or it would take a broker out of a load balancer."""
        self.follower_sessions = FollowerSessions(env, self.leaders, lambda: membership.image)
        self._node_id = node_id
        self._env = env
        self._membership = membership
        self._tasks = tasks
        self._held: dict[PartitionKey, Partition] = {}
        self._applied = Image()
        self._leaderless: list[PartitionKey] = []
        self._fetchers: dict[int, Fetcher] = {}
        self._followed: dict[int, dict[PartitionKey, Followed]] = {}
        self._repairs: set[PartitionKey] = set()
        """Damaged logs that their fetchers are to cut back before they first speak to this epoch's leader."""
        self._recent = RecentAllowance()
        self._is_copying = True
        self._session_ids = itertools.count(1)
        self._deleted_below: dict[PartitionKey, tuple[int, int]] = {}
        """How far records and tombstones were deleted when the followers were last told."""

    def open(self, store: LogStore) -> None:
        self._store = store
        store.on_damage = lambda _: self._membership.beat_soon()

    def apply(self, image: Image) -> None:
        outdated, changed = _changed_topics(self._applied, image)
        # Copies, since each fetcher keeps the partitions that it was given.
        before, self._held = self._held, self._held.copy()
        followed = defaultdict(dict, {leader: partitions.copy() for leader, partitions in self._followed.items()})
        for topic, partition in _partitions_of(outdated):
            key = (topic.id, partition.index)
            self._held.pop(key, None)
            if partition.leader is not None:
                followed[partition.leader].pop(key, None)
        for topic, partition in _partitions_of(changed):
            if self._node_id not in partition.replicas:
                continue
            key = (topic.id, partition.index)
            self._held[key] = partition
            log = self._store.logs.get(key)
            if log is None:
                log = self._store.create(topic.name, topic.id, partition.index, topic.config)
            log.config, log.is_follower = topic.config, partition.leader != self._node_id
            if key not in before:
                self._store.check_epochs(log, partition.leader_epoch)
            if key not in before or before[key].leader_epoch != partition.leader_epoch:
                self._begin_epoch(image, topic, partition, log)
            elif key in self.leaders:
                self.leaders[key].on_metadata(image, topic, partition)
                if before[key].replicas != partition.replicas:
                    self.follower_sessions.began_leading(key)
                if before[key].isr != partition.isr and self.leaders[key].leadership.awaits_any_start():
                    self.follower_sessions.hasten(key)  # One that has just left must be asked, to get back in.
            if partition.leader is not None and partition.leader != self._node_id:
                followed[partition.leader][key] = Followed(log, partition.leader_epoch)
        self._followed = {leader: partitions for leader, partitions in followed.items() if partitions}
        self._follow()
        self._leaderless = [key for key, partition in self._held.items() if partition.leader is None]
        if self._may_have_been_fenced(image, before):
            self.has_caught_up = False
        self._applied = image
        self._check_caught_up()
        for key in [key for key in self._store.logs if key not in self._held]:
            self._resign(key)
            self._repairs.discard(key)
            self._store.delete(key)

    def stop(self) -> None:
        self._followed = {}
        self._follow()
        for key in list(self.leaders):
            self._resign(key)

    def on_disk_change(self, condition: Condition, steps_aside: bool) -> None:
        """Called again and again while the disk is not well, and once when it is."""
        self.has_caught_up &= not steps_aside
        for leader in self.leaders.values():
            leader.is_handing_over, leader.cannot_read = steps_aside, condition is Condition.FAILING
        # Copying writes on the event loop, so it would only hold up the rest of the node.
        is_copying = not steps_aside or condition is Condition.ON_TRIAL
        if is_copying != self._is_copying:
            self._is_copying = is_copying
            self._follow()

    def report(self, status: pb.Status) -> None:
        """Add what the controller should know to a heartbeat."""
        for (topic_id, index), leader in self.leaders.items():
            if (proposal := leader.leadership.proposal) is not None:
                status.proposals.add(
                    topic_id=topic_id,
                    partition=index,
                    partition_epoch=proposal.partition_epoch,
                    isr=proposal.isr,
                    joiner_epochs=proposal.joiner_epochs,
                )
        for key in self._leaderless:
            log = self._store.logs[key]
            status.log_ends.add(
                topic_id=key[0],
                partition=key[1],
                leader_epoch=self._held[key].leader_epoch,
                last_epoch=log.last_epoch,
                end_offset=log.end_offset,
            )
        for log in self._store.damaged():
            key = (log.topic_id, log.partition)
            if (partition := self._held.get(key)) is not None and key not in self._repairs:
                status.damage.add(topic_id=log.topic_id, partition=log.partition, leader_epoch=partition.leader_epoch)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._check_caught_up()  # A disk can recover with no change to the metadata.
            has_lease, sessions = self._membership.has_lease, self._membership.peers.sessions
            silent = [node for node in sessions.nodes() if sessions.is_silent(node, self._env.now())]
            for key, leader in self.leaders.items():
                if silent or not has_lease or leader.is_stranded:
                    leader.check_contact(has_lease, silent)
                leader.tick()
                deleted_below = (leader.log.start_offset, leader.log.purged_below)
                if self._deleted_below.get(key) != deleted_below:
                    self._deleted_below[key] = deleted_below
                    self.follower_sessions.offsets_moved(key)

    def appended(self, key: PartitionKey, size: int) -> None:
        self.follower_sessions.appended(key, size)

    def offsets_moved(self, key: PartitionKey) -> None:
        self.follower_sessions.offsets_moved(key)

    def proposed(self) -> None:
        self._membership.beat_soon()

    def _may_have_been_fenced(self, image: Image, before: dict[PartitionKey, Partition]) -> bool:
        """A snapshot can skip the versions in which it was, and then shows only the in-sync sets that it has left."""
        node_id = self._node_id
        if node_id not in image.live_epochs:
            return True
        return image.version > self._applied.version + 1 and any(
            node_id not in partition.isr and key in before and node_id in before[key].isr
            for key, partition in self._held.items()
        )

    def _check_caught_up(self) -> None:
        membership = self._membership
        if not self.has_caught_up and membership.state is BrokerState.LIVE and not membership.steps_aside:
            own = (p for p in self._held.values() if p.leader is not None and self._node_id in (p.origin or p.replicas))
            self.has_caught_up = all(self._node_id in partition.isr for partition in own)

    def _begin_epoch(self, image: Image, topic: Topic, partition: Partition, log: Log) -> None:
        key = (topic.id, partition.index)
        self._resign(key)
        self._repairs.discard(key)
        log.keep_tombstones_from = 0  # Until a leader says how far it has dropped them.
        if partition.leader == self._node_id:
            self.leaders[key] = LeaderReplica(image, topic, partition, log, self._env, self._tasks, self, self._recent)
            self.follower_sessions.began_leading(key)
        elif log.damage and partition.leader is not None and self._node_id not in partition.isr + partition.eligible:
            # Only now is it safe to drop records: nobody counts on them, and this epoch's leader has not heard of them.
            self._repairs.add(key)

    def _resign(self, key: PartitionKey) -> None:
        if (leader := self.leaders.pop(key, None)) is not None:
            self._deleted_below.pop(key, None)
            leader.resign()

    def _follow(self) -> None:
        followed = self._followed if self._is_copying else {}
        for leader, fetcher in list(self._fetchers.items()):
            if not fetcher.extend_to(followed.get(leader, {})):
                self._fetchers.pop(leader).stop()
        for leader, partitions in followed.items():
            if leader not in self._fetchers:
                self._fetchers[leader] = Fetcher(
                    self._node_id,
                    leader,
                    partitions,
                    self._env,
                    self._membership,
                    self._tasks,
                    self._session_ids,
                    self._repairs,
                )


def _changed_topics(old: Image, new: Image) -> tuple[list[Topic], list[Topic]]:
    """The topics that differ, as they were and as they are. A change in the live brokers concerns every leader."""
    if old.live_epochs != new.live_epochs:
        return list(old.topics.values()), list(new.topics.values())
    outdated = [topic for name, topic in old.topics.items() if new.topics.get(name) is not topic]
    return outdated, [topic for name, topic in new.topics.items() if old.topics.get(name) is not topic]


def _partitions_of(topics: Iterable[Topic]) -> Iterator[tuple[Topic, Partition]]:
    return ((topic, partition) for topic in topics for partition in topic.partitions)
