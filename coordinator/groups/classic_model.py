"""The values of Kafka's classic group protocol, in which the members work out the assignment and we only relay it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from skidway.coordinator.groups.model import GroupState
from skidway.wire.errors import Code, Fault

_Reply = TypeVar("_Reply")


class Phase(Enum):
    """The values are Kafka's names."""

    EMPTY = "Empty"
    JOINING = "PreparingRebalance"
    SYNCING = "CompletingRebalance"
    STABLE = "Stable"


CONSUMER_STATES = {GroupState.EMPTY: "Empty", GroupState.REBALANCING: "Reconciling", GroupState.STABLE: "Stable"}
"""Kafka's names for the states of a group whose partitions the broker assigns."""


class RejectionReason(Enum):
    """Each makes a client do something different."""

    UNKNOWN_MEMBER = auto()
    OTHER_GENERATION = auto()
    REBALANCING = auto()
    REPLACED = auto()
    NO_COMMON_PROTOCOL = auto()
    BAD_SESSION_TIMEOUT = auto()
    GROUP_FULL = auto()
    SUBSCRIBED = auto()
    NO_GROUP = auto()
    # The rest are for the consumer protocol.
    FENCED_EPOCH = auto()
    STALE_EPOCH = auto()
    UNKNOWN_ASSIGNOR = auto()
    BAD_PATTERN = auto()
    NOT_UPGRADED = auto()


class Rejected(Fault):
    def __init__(self, reason: RejectionReason, message: str) -> None:
        super().__init__(Code.FENCED_MEMBER, message)
        self.reason = reason


class MemberIdentity(NamedTuple):
    """Who a request says that it is from. A dynamic member has no instance id."""

    group: str
    member_id: str
    generation: int = -1
    instance_id: str = ""
    protocol_type: str | None = None
    protocol: str | None = None
    """With the type, what a member that syncs believes the generation to use, if it says."""


@dataclass(frozen=True, slots=True)
class Join:
    group: str
    member_id: str  # Empty for a newcomer.
    fresh_id: str  # The id that a newcomer is to get.
    protocol_type: str
    protocols: Mapping[str, bytes]  # The most preferred first.
    session_timeout_ms: int
    rebalance_timeout_ms: int
    instance_id: str = ""
    client_id: str = ""
    client_host: str = ""
    id_first: bool = True  # A dynamic newcomer is only told its id, so that a lost reply leaves no member behind.
    can_skip_assignment: bool = False
    """It understands `Joined.skip_assignment`."""


class Candidate(NamedTuple):
    member_id: str
    instance_id: str
    metadata: bytes


class Joined(NamedTuple):
    """With generation -1 it only names the id with which to join."""

    member_id: str
    generation: int = -1
    protocol: str = ""
    leader: str = ""
    members: tuple[Candidate, ...] = ()  # For the leader alone.
    skip_assignment: bool = False
    """It leads, and so watches the topics for new partitions, but the assignment in force stays."""


@dataclass(slots=True)
class Ticket(Generic[_Reply]):
    """A request that is held until the group gets further. `Ready.changed` names its member when it has a reply."""

    group: str
    member_id: str
    reply: _Reply | Rejected | None = None


@dataclass(slots=True)
class ClassicMember:
    id: str
    instance_id: str
    client_id: str
    client_host: str
    session_timeout_ms: int
    rebalance_timeout_ms: int
    protocols: Mapping[str, bytes]
    assignment: bytes = b""
    # The rest is not stored.
    expires_at: float = 0.0
    is_stored: bool = False
    must_sync: bool = False
    join: Ticket[Joined] | None = None
    sync: Ticket[bytes] | None = None


class Generation(NamedTuple):
    """What a completed rebalance settled. Each member's record repeats it, so that a partial write shows."""

    number: int
    size: int
    protocol_type: str
    protocol: str
    leader: str


class ClassicMemberView(NamedTuple):
    id: str
    instance_id: str
    client_id: str
    client_host: str
    metadata: bytes
    assignment: bytes


@dataclass(frozen=True, slots=True)
class ClassicView:
    """Any group, as Kafka's tools expect to see it."""

    name: str
    phase: Phase
    protocol_type: str
    protocol: str = ""
    members: tuple[ClassicMemberView, ...] = field(default=())
    consumer_state: GroupState | None = None
    """In a listing, set if the group has members whose partitions the broker assigns."""
