"""The cluster's metadata at one version. Immutable, so the Raft thread and the event loop share it without locks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property

from skidway.coordinator.metadata.access import User
from skidway.coordinator.metadata.levels import FIRST_LEVEL
from skidway.coordinator.metadata.mirror import Mirror
from skidway.coordinator.metadata.topic_config import TopicConfig, default_min_isr, effective_config
from skidway.wire.errors import Code, Fault

PartitionKey = tuple[str, int]
"""A topic id and a partition number."""


class BrokerState(IntEnum):
    """The values are those of `skidway.v1.BrokerState`, and are stored."""

    LIVE = 1
    STOPPING = 2
    FENCED = 3


@dataclass(frozen=True, slots=True)
class Broker:
    node_id: int
    address: str
    kafka_address: str = ""
    state: BrokerState = BrokerState.FENCED
    epoch: int = 0
    """The metadata version that registered this process; 0 for a voter that has yet to register."""
    incarnation: str = ""
    rack: str = ""
    draining: bool = False


@dataclass(frozen=True, slots=True)
class Partition:
    index: int
    replicas: tuple[int, ...]
    """The preferred leader first."""
    isr: tuple[int, ...]
    leader: int | None
    leader_epoch: int = 0
    partition_epoch: int = 0
    eligible: tuple[int, ...] = ()
    """Out of sync, yet known to hold every committed record: they left as the high watermark came to a stand."""
    crashed: tuple[int, ...] = ()
    """They would be eligible, had they not stopped without flushing."""
    origin: tuple[int, ...] = ()
    target: tuple[int, ...] = ()
    """During a move, the replicas before it and after it. `replicas` then holds both."""

    @property
    def destination(self) -> tuple[int, ...]:
        return self.target or self.replicas

    @property
    def awaited(self) -> tuple[int, ...]:
        """While there is no leader, the replicas whose return would give it one without loss."""
        return self.isr or self.eligible or self.crashed or self.replicas

    @property
    def is_under_replicated(self) -> bool:
        return any(node not in self.isr for node in self.origin or self.replicas)


@dataclass(frozen=True)
class Topic:
    name: str
    id: str
    overrides: Mapping[str, str]
    partitions: tuple[Partition, ...]
    mirror: Mirror | None = None

    @cached_property
    def is_mirrored(self) -> bool:
        """Whether only a mirror may write to it."""
        return self.mirror is not None and not self.mirror.promoted

    @cached_property
    def replica_count(self) -> int:
        """Partitions differ if some were moved by hand, or a change of it was cancelled part of the way."""
        return max(len(partition.destination) for partition in self.partitions)

    @cached_property
    def config(self) -> TopicConfig:
        return effective_config(self.overrides, self.replica_count)

    @property
    def settings(self) -> dict[str, str]:
        """Those in force, and the others that were set."""
        return {**self.config.as_text(), **self.overrides}

    def min_isr(self, partition: Partition) -> int:
        """While the number of replicas changes the smaller one counts, so that writes need not wait for the copying."""
        size = min(len(partition.origin), len(partition.target)) or len(partition.replicas)
        if "min.insync.replicas" in self.overrides:
            return min(self.config.min_insync_replicas, size)
        return default_min_isr(size)

    def partition(self, index: int) -> Partition:
        if not 0 <= index < len(self.partitions):
            raise Fault(
                Code.UNKNOWN_PARTITION,
                f"topic {self.name!r} has no partition {index}: use 0 to {len(self.partitions) - 1}",
            )
        return self.partitions[index]


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of a request. Kept for a while, so that a repeat is answered and not carried out again."""

    code: Code | None = None
    message: str = ""
    number: int = 0


@dataclass(frozen=True)
class Image:
    version: int = 0
    cluster_id: str = ""
    brokers: Mapping[int, Broker] = field(default_factory=dict)
    topics: Mapping[str, Topic] = field(default_factory=dict)
    next_producer_id: int = 0
    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    """By request id, oldest first."""
    move_throttle: int = 0
    """Bytes a second that each leader may send to the new replicas of moves; 0 has no limit."""
    standing_throttle: int = 0
    """What moves get that name no throttle, if an operator has set that; otherwise 0."""
    users: Mapping[str, User] = field(default_factory=dict)
    feature_level: int = FIRST_LEVEL
    """Every node knows it, and nothing of a higher level may reach Raft, a peer or a disk. It never falls."""
    first_leader_epochs: Mapping[str, int] = field(default_factory=dict)
    """By the name of a deleted topic, or by "" for all names. See `first_leader_epoch`."""

    @cached_property
    def topics_by_id(self) -> Mapping[str, Topic]:
        return {topic.id: topic for topic in self.topics.values()}

    @cached_property
    def live_epochs(self) -> Mapping[int, int]:
        """The broker epoch of each broker that may lead or join an in-sync set."""
        return {broker.node_id: broker.epoch for broker in self.brokers.values() if broker.state is BrokerState.LIVE}

    def topic(self, name: str) -> Topic:
        topic = self.topics.get(name)
        if topic is None:
            raise Fault(
                Code.UNKNOWN_TOPIC,
                f"there is no topic {name[:300]!r}: check the name, or create it with `skidway topic create`",
            )
        return topic

    def first_leader_epoch(self, name: str) -> int:
        """Above every epoch of the deleted topics of this name, so that a client never takes a new log for an old one.

        It is 0 if no topic is known to have had the name.
        """
        return self.first_leader_epochs.get(name) or self.first_leader_epochs.get("", 0)

    def with_first_leader_epochs(self, changed: Mapping[str, int]) -> Image:
        merged = {**self.first_leader_epochs, **changed}
        kept = {name: epoch for name, epoch in sorted(merged.items()) if not name or epoch > merged.get("", 0)}
        return replace(self, first_leader_epochs=kept)

    def partitions(self) -> Iterator[tuple[Topic, Partition]]:
        for topic in self.topics.values():
            for partition in topic.partitions:
                yield topic, partition

    def moving(self) -> list[tuple[Topic, Partition]]:
        return [(topic, partition) for topic, partition in self.partitions() if partition.target]

    def with_broker(self, broker: Broker) -> Image:
        return replace(self, brokers={**self.brokers, broker.node_id: broker})

    def with_topic(self, topic: Topic) -> Image:
        return replace(self, topics={**self.topics, topic.name: topic})

    def map_partitions(self, change: Callable[[Topic, Partition], Partition]) -> Image:
        """Pass every partition through `change`, raising the partition epoch of each that comes back different."""
        changed = {}
        for topic in self.topics.values():
            partitions = tuple(_raise_epoch(old, change(topic, old)) for old in topic.partitions)
            if partitions != topic.partitions:
                changed[topic.name] = replace(topic, partitions=partitions)
        return replace(self, topics={**self.topics, **changed}) if changed else self


def _raise_epoch(old: Partition, new: Partition) -> Partition:
    return old if new is old or new == old else replace(new, partition_epoch=old.partition_epoch + 1)
