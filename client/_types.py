"""The values that the client returns. All are immutable. An offset that marks an end or a position means "next".

Pickles name this module, so the classes stay in it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

BrokerState = Literal["live", "stopping", "fenced", "unknown"]
GroupState = Literal["empty", "rebalancing", "stable", "unknown"]


class Receipt(NamedTuple):
    """Where a record was written. The offset is None with acks=0."""

    partition: int
    offset: int | None


class TopicPartition(NamedTuple):
    """One partition of one topic. Equal to the plain tuple."""

    topic: str
    partition: int


@dataclass(frozen=True, slots=True)
class TopicSummary:
    """A topic in brief; the numbers count partitions, except `replicas`, which is per partition."""

    name: str
    topic_id: str
    partitions: int
    replicas: int
    compacted: bool
    under_replicated_partitions: int
    leaderless_partitions: int


@dataclass(frozen=True, slots=True)
class PartitionDescription:
    """Who holds a partition, by node id, and its offsets, which are None with an `error` if no leader gave them."""

    partition: int
    leader: int | None
    leader_epoch: int
    replicas: list[int]
    isr: list[int]
    log_start_offset: int | None
    high_watermark: int | None
    log_end_offset: int | None
    size_bytes: int | None
    error: str | None


@dataclass(frozen=True, slots=True)
class TopicMirror:
    """Where a topic is, or was, copied from.

    `lag` is how many of the source's offsets were missing when the mirror last reported, `silent_seconds` ago. Both
    are None once the topic is promoted, and until the mirror has reported to the leader of every partition.
    """

    source: str
    promoted: bool
    lag: int | None
    silent_seconds: float | None


@dataclass(frozen=True, slots=True)
class TopicDescription:
    """A topic in full. `config` has every setting in force, and `overridden` names those that are not defaults.

    `without_effect` names those of them that are only stored, because they tune Kafka's internals.
    """

    name: str
    topic_id: str
    partitions: list[PartitionDescription]
    config: dict[str, str]
    overridden: list[str]
    without_effect: list[str] = field(default_factory=list)
    mirror: TopicMirror | None = None


@dataclass(frozen=True, slots=True)
class BrokerDescription:
    """A member of the cluster, with the address that it advertises and how many replicas it holds and leads.

    `version` is that of Skidway when the broker was last heard, or None if the broker that answered does not know.
    """

    node_id: int
    address: str
    state: BrokerState
    voter: bool
    rack: str | None
    draining: bool
    replicas: int
    leaders: int
    version: str | None


@dataclass(frozen=True, slots=True)
class ClusterDescription:
    """The brokers, the controller's node id (None while there is none), and counts of topics and partitions.

    `feature_level` rises by itself once the brokers in `feature_level_waits_for` are upgraded and live. The topics in
    `topics_with_fewer_replicas` have fewer than `default_replicas`, which a new topic gets. If the broker that answered
    runs Skidway 0.1, `default_replicas` is None and the lists of node ids and topics are empty.
    """

    cluster_id: str
    controller: int | None
    brokers: list[BrokerDescription]
    topics: int
    partitions: int
    under_replicated_partitions: int
    leaderless_partitions: int
    moving_partitions: int
    feature_level: int
    feature_level_waits_for: list[int]
    default_replicas: int | None
    topics_with_fewer_replicas: list[str]
    brokers_with_sick_disks: list[int]


@dataclass(frozen=True, slots=True)
class Election:
    """A partition that had no leader, the brokers that it waited for, its live replicas, and which of them now leads.

    `leader` is None in a dry run, and if there is no candidate.
    """

    topic: str
    partition: int
    waited_for: list[int]
    candidates: list[int]
    leader: int | None


@dataclass(frozen=True, slots=True)
class Move:
    """A partition's change of replicas, with an estimate of the bytes left to copy if its leader gave one."""

    topic: str
    partition: int
    from_replicas: list[int]
    to_replicas: list[int]
    remaining_bytes: int | None


@dataclass(frozen=True, slots=True)
class GroupSummary:
    """A group in brief, with the number of its live members and the node id of its coordinator.

    `lag` and `lag_seconds` are None unless they were asked for, and are known for every partition.
    """

    name: str
    state: GroupState
    members: int
    topics: list[str]
    coordinator: int
    lag: int | None = None
    lag_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class GroupMember:
    """A member of a group. One that is `away` is static and has left; its partitions wait for it."""

    member_id: str
    instance_id: str | None
    client_name: str
    topics: list[str]
    away: bool


@dataclass(frozen=True, slots=True)
class GroupPartition:
    """How far a group has read one partition. `error` says why a value is None that should not be."""

    topic: str
    partition: int
    member_id: str | None
    current_offset: int | None
    committed_offset: int | None
    log_start_offset: int | None
    high_watermark: int | None
    log_end_offset: int | None
    lag: int | None
    lag_seconds: float | None
    error: str | None


@dataclass(frozen=True, slots=True)
class GroupDescription:
    """A group in full, with the node id of its coordinator."""

    name: str
    state: GroupState
    coordinator: int
    topics: list[str]
    members: list[GroupMember]
    partitions: list[GroupPartition]


@dataclass(frozen=True, slots=True)
class Truncation:
    """How the start of one partition's log moved."""

    partition: int
    old_start: int
    new_start: int


@dataclass(frozen=True, slots=True)
class SeekResult:
    """How a group's commit on one partition moved. `old_offset` is None if there was no commit."""

    partition: int
    old_offset: int | None
    new_offset: int
