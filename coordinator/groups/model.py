"""The values that go into and come out of the group logic, and the two things that it stores: members and commits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Partition(NamedTuple):
    """Named by topic id, so that nothing carries over to a later topic of the same name."""

    topic_id: str
    number: int


class TopicShape(NamedTuple):
    """All that groups need to know of a topic."""

    id: str
    partitions: int


@dataclass(frozen=True, slots=True)
class KafkaProfile:
    """What a member that speaks Kafka's consumer protocol says once, and then leaves out of its heartbeats."""

    names: tuple[str, ...] = ()  # Its topics are these and those that the pattern matches.
    pattern: str = ""
    assignor: str = ""
    rack: str = ""
    client_id: str = ""
    client_host: str = ""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """A heartbeat: the whole state of a member, as the member sees it. A timeout of 0 means the default."""

    group: str
    member_id: str
    epoch: int
    topics: tuple[str, ...]
    owned: Mapping[Partition, int | None] | None = field(default_factory=dict)
    """With the current offset, if known. None if a Kafka member does not say."""
    session_timeout_ms: int = 0
    processing_timeout_ms: int = 0
    instance_id: str = ""
    client_name: str = ""
    kafka: KafkaProfile | None = None


@dataclass(frozen=True, slots=True)
class Offset:
    """A commit as callers name it. An empty `topic_id` means whichever topic has the name."""

    topic: str
    partition: int
    offset: int
    topic_id: str = ""
    metadata: str = ""
    leader_epoch: int = -1


@dataclass(frozen=True, slots=True)
class Commit:
    offset: int
    leader_epoch: int
    metadata: str
    committed_ms: int


class Verification(NamedTuple):
    """A transaction that its coordinator has confirmed the group to be part of."""

    producer_id: int
    epoch: int
    number: int


@dataclass(slots=True)
class Pending:
    """One producer's latest transaction in one group. `StoredPending` explains the fields."""

    epoch: int
    number: int
    ended: bool = False
    opened_ms: int = 0
    commits: dict[Partition, tuple[Commit, int]] = field(default_factory=dict)  # Each with its order.


class OpenInGroup(NamedTuple):
    group: str
    transaction: Verification
    opened_ms: int


@dataclass(slots=True)
class Holding:
    """A member's claim on a partition. It ends only when the member confirms the revocation, or is removed."""

    granted_epoch: int
    revoked_epoch: int = 0
    confirmed: bool = False  # A Kafka member has sent an epoch at which it had the partition.
    release_by: float = 0.0  # Not stored.


@dataclass(slots=True)
class Member:
    id: str
    joined_epoch: int
    epoch: int
    topics: tuple[str, ...]
    instance_id: str
    client_name: str
    session_timeout_ms: int
    processing_timeout_ms: int
    away: bool = False
    holdings: dict[Partition, Holding] = field(default_factory=dict)
    kafka: KafkaProfile | None = None
    expires_at: float = 0.0  # Not stored.
    positions: Mapping[Partition, int | None] = field(default_factory=dict)  # Not stored.


@dataclass(frozen=True, slots=True)
class Assigned:
    topic: str
    topic_id: str
    partition: int
    committed_offset: int | None


@dataclass(frozen=True, slots=True)
class Assignment:
    """The reply to a heartbeat."""

    epoch: int
    partitions: tuple[Assigned, ...]
    missing_topics: tuple[str, ...]
    more_coming: bool


class GroupState(Enum):
    EMPTY = "empty"
    REBALANCING = "rebalancing"
    STABLE = "stable"


@dataclass(frozen=True, slots=True)
class Summary:
    name: str
    state: GroupState
    members: int
    topics: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class MemberView:
    id: str
    instance_id: str
    client_name: str
    topics: tuple[str, ...]
    away: bool
    kafka: KafkaProfile | None = None


@dataclass(frozen=True, slots=True)
class PartitionView:
    topic: str
    topic_id: str
    partition: int
    member_id: str | None
    current_offset: int | None
    committed_offset: int | None


@dataclass(frozen=True, slots=True)
class GroupView:
    summary: Summary
    members: tuple[MemberView, ...]
    partitions: tuple[PartitionView, ...]
