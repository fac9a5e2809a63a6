"""Members that speak Kafka's consumer protocol (KIP-848). They are members of a `Membership`, beside gRPC ones.

Their heartbeats leave out what has not changed, their epochs have 31 bits, and they keep their id when they join again.
This module turns such a heartbeat into a whole one, and refuses it for the reasons that Kafka's clients tell apart.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from skidway.coordinator.groups import limits
from skidway.coordinator.groups.assignor import RANGE, UNIFORM
from skidway.coordinator.groups.classic_model import Rejected, RejectionReason
from skidway.coordinator.groups.membership import Membership
from skidway.coordinator.groups.model import GroupState, Heartbeat, KafkaProfile, Member, Partition
from skidway.wire.errors import Code, Fault

JOIN, LEAVE, STEP_AWAY = 0, -1, -2
"""Epochs with a meaning of their own. The last is for a static member that will be back."""

SESSION_TIMEOUT_MS = 45_000
"""Kafka's default. The protocol gives a member no way to ask for another."""
INTERVAL_MS = 1000
HANDOVER_INTERVAL_MS = 200
"""A heartbeat cannot wait here for news, as it would hold up the commits behind it. So it comes sooner instead."""

_EPOCHS = 2**31 - 1
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class KafkaHeartbeat:
    """None stands for "as before"."""

    group: str
    member_id: str
    epoch: int
    names: tuple[str, ...] | None = None
    pattern: str | None = None
    owned: Collection[Partition] | None = None
    rebalance_timeout_ms: int | None = None
    instance_id: str | None = None
    assignor: str | None = None
    rack: str | None = None
    client_id: str = ""
    client_host: str = ""


class KafkaAssignment(NamedTuple):
    epoch: int
    interval_ms: int = 0
    partitions: tuple[Partition, ...] | None = None  # None if the member knows them.


class KafkaMemberView(NamedTuple):
    id: str
    epoch: int
    instance_id: str
    profile: KafkaProfile
    topics: tuple[str, ...]
    assigned: list[tuple[str, Partition]]  # Each with its topic's name.
    target: list[tuple[str, Partition]]


class KafkaGroupView(NamedTuple):
    state: GroupState
    epoch: int
    assignor: str
    members: tuple[KafkaMemberView, ...]


def check(beat: KafkaHeartbeat) -> None:
    """What can be refused without looking at the group."""
    limits.check_name("member id", beat.member_id)
    for what, name in (("instance id", beat.instance_id), ("rack", beat.rack)):
        if name is not None:
            limits.check_name(what, name)
    if beat.epoch < STEP_AWAY:
        raise Fault(Code.INVALID_ARGUMENT, f"{beat.epoch} is no member epoch: send 0 to join, or -1 or -2 to leave")
    if beat.epoch == STEP_AWAY and beat.instance_id is None:
        raise Fault(Code.INVALID_ARGUMENT, "only a static member leaves with epoch -2: send the instance id, or -1")
    if beat.epoch == JOIN and (not _is_whole(beat) or beat.owned):
        raise Fault(
            Code.INVALID_ARGUMENT,
            "to join, send a rebalance timeout, topics or a regular expression, and an empty list of partitions",
        )
    if beat.assignor is not None and beat.assignor not in (UNIFORM, RANGE):
        raise Rejected(
            RejectionReason.UNKNOWN_ASSIGNOR,
            f"there is no assignor {beat.assignor[:100]!r}: set group.remote.assignor to {UNIFORM} or {RANGE}",
        )
    limits.check_topics(beat.group, beat.names or ())


def subscription(membership: Membership, beat: KafkaHeartbeat) -> tuple[tuple[str, ...], str]:
    """The topic names and the regular expression that hold once this heartbeat is taken in."""
    profile = _profile(membership.members.get(beat.member_id), beat)
    return profile.names, profile.pattern


def heartbeat(membership: Membership, beat: KafkaHeartbeat, matched: Iterable[str], now: float) -> KafkaAssignment:
    """`matched` are the topics that the member's regular expression stands for at present."""
    member = _sender(membership, beat)
    if beat.epoch < JOIN:
        membership.leave(beat.member_id, now, for_good=beat.epoch == LEAVE)
        return KafkaAssignment(beat.epoch)
    epoch, timeout_ms = JOIN, 0
    if member is not None and beat.epoch != JOIN:
        epoch, timeout_ms = _had_epoch(member, beat.epoch, RejectionReason.FENCED_EPOCH), member.processing_timeout_ms
    if beat.rebalance_timeout_ms is not None:
        timeout_ms = limits.nearest_processing_timeout_ms(beat.rebalance_timeout_ms)
    profile = _profile(member, beat)
    whole = Heartbeat(
        group=beat.group,
        member_id=beat.member_id,
        epoch=epoch,
        topics=tuple(sorted({*profile.names, *matched})),
        owned=None if beat.owned is None else dict.fromkeys(beat.owned),
        session_timeout_ms=SESSION_TIMEOUT_MS,
        processing_timeout_ms=timeout_ms,
        instance_id=beat.instance_id or "",
        client_name=f"{profile.client_id[:60]} (Kafka)",
        kafka=profile,
    )
    limits.check_topics(beat.group, whole.topics)
    if member is not None and epoch == JOIN and member.instance_id != whole.instance_id:
        membership.leave(member.id, now, for_good=True)
    membership.heartbeat(whole, now)

    member = membership.members[beat.member_id]
    kept = [partition for partition, holding in member.holdings.items() if not holding.revoked_epoch]
    in_handover = len(kept) < len(member.holdings) or membership.awaits_partitions(member.id)
    return KafkaAssignment(
        _short(member.epoch),
        HANDOVER_INTERVAL_MS if in_handover else INTERVAL_MS,
        tuple(sorted(kept)) if member.epoch != epoch or _is_whole(beat) else None,
    )


def identify(membership: Membership, member_id: str, epoch: int) -> tuple[Member, int]:
    """The member behind a request about commits, and the epoch in full. Any that it has had will do."""
    member = membership.members.get(member_id)
    if member is None or member.kafka is None:
        raise _unknown(member_id)
    return member, _had_epoch(member, epoch, RejectionReason.STALE_EPOCH)


def check_commit(membership: Membership, member: Member, epoch: int, partition: Partition) -> None:
    """Kafka lets a member that is up to date commit any partition. Here that stops at one that another member holds."""
    holding = member.holdings.get(partition)
    if holding is not None and epoch >= holding.granted_epoch:
        return
    if partition in membership.holders or epoch != member.epoch:
        raise Rejected(
            RejectionReason.STALE_EPOCH,
            f"member {member.id!r} does not own partition {partition.number}, or has lost it since reading it",
        )


def view(membership: Membership, names: Mapping[str, str]) -> KafkaGroupView:
    """With its gRPC members. `names` are the topics' by id."""
    targets: dict[str, list[tuple[str, Partition]]] = {}
    for partition, member_id in sorted(membership.target.items()):
        targets.setdefault(member_id, []).append((names[partition.topic_id], partition))
    members = [
        KafkaMemberView(
            member.id,
            STEP_AWAY if member.away else _short(member.epoch),
            member.instance_id,
            member.kafka or KafkaProfile(member.topics, client_id=member.client_name),
            member.topics,
            [(names[key.topic_id], key) for key, held in sorted(member.holdings.items()) if not held.revoked_epoch],
            targets.get(member.id, []),
        )
        for _, member in sorted(membership.members.items())
    ]
    epoch = max(member.epoch for member in membership.members.values())
    return KafkaGroupView(membership.state, _short(epoch), membership.assignor, tuple(members))


def _sender(membership: Membership, beat: KafkaHeartbeat) -> Member | None:
    """None for a newcomer."""
    member = membership.members.get(beat.member_id)
    if member is not None and member.kafka is None:
        raise Fault(Code.INVALID_ARGUMENT, f"{member.id!r} is the id of a gRPC member: use another")
    if beat.epoch == JOIN:
        return member
    if beat.instance_id is not None and (member is None or member.instance_id != beat.instance_id):
        if membership.instance(beat.instance_id) is None:
            raise _unknown(beat.member_id)
        raise Rejected(RejectionReason.REPLACED, f"another member has taken over instance {beat.instance_id!r}")
    if member is None:
        raise _unknown(beat.member_id)
    return member


def _profile(member: Member | None, beat: KafkaHeartbeat) -> KafkaProfile:
    before = (member and member.kafka) or KafkaProfile()
    if beat.epoch == JOIN:
        before = KafkaProfile(rack=before.rack, client_id=beat.client_id, client_host=beat.client_host)
    return KafkaProfile(
        before.names if beat.names is None else tuple(sorted(set(beat.names))),
        _newer(beat.pattern, before.pattern),
        _newer(beat.assignor, before.assignor),
        _newer(beat.rack, before.rack),
        before.client_id,
        before.client_host,
    )


def _newer(sent: _T | None, before: _T) -> _T:
    return before if sent is None else sent


def _is_whole(beat: KafkaHeartbeat) -> bool:
    """A client sends everything when it joins, and after a request that failed."""
    subscribes = beat.names is not None or beat.pattern is not None
    return subscribes and beat.owned is not None and beat.rebalance_timeout_ms is not None


def _short(epoch: int) -> int:
    """Our epochs grow with the commits topic, beyond the protocol's 31 bits, so they wrap round to 1."""
    return (epoch - 1) % _EPOCHS + 1


def _had_epoch(member: Member, short: int, otherwise: RejectionReason) -> int:
    epoch = member.epoch - (member.epoch - short) % _EPOCHS
    if short <= 0 or member.away or epoch < member.joined_epoch:
        raise Rejected(otherwise, f"member {member.id!r} is not at epoch {short}: drop its partitions and join again")
    return epoch


def _unknown(member_id: str) -> Rejected:
    return Rejected(
        RejectionReason.UNKNOWN_MEMBER,
        f"member {member_id[:255]!r} is not in the group: it left, missed its session timeout, or took longer than "
        "max.poll.interval.ms to give up a partition; drop its partitions and join again",
    )
