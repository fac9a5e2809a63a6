"""The classic groups of a shard. A group is here only while it has members, or has handed out an id."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from skidway.coordinator.groups import limits
from skidway.coordinator.groups.classic import ClassicGroup
from skidway.coordinator.groups.classic_model import (
    ClassicMember,
    ClassicMemberView,
    ClassicView,
    Generation,
    Join,
    Joined,
    MemberIdentity,
    Phase,
    Rejected,
    RejectionReason,
    Ticket,
)
from skidway.coordinator.groups.consumer_protocol import (
    CONSUMER,
    assigned_partitions,
    write_assignment,
    write_subscription,
)
from skidway.coordinator.groups.journal import Journal
from skidway.coordinator.groups.model import GroupState, GroupView, MemberView, Summary
from skidway.wire.errors import Code, Fault

MAX_PROTOCOLS = 32
MAX_MEMBER_BYTES = 384 * 1024
"""Of a member's protocols, and of its assignment. Together they fit in one record of the commits topic."""

_EMPTIED_KEPT = 1000
_PHASES = {GroupState.EMPTY: Phase.EMPTY, GroupState.REBALANCING: Phase.JOINING, GroupState.STABLE: Phase.STABLE}


class ClassicGroups:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._groups: dict[str, ClassicGroup] = {}
        self.emptied: dict[str, None] = {}
        """The latest groups to lose their last member. Nothing of them is stored, but clients expect to delete them."""
        self._replayed: dict[tuple[str, str], tuple[Generation, ClassicMember]] = {}

    @property
    def names(self) -> Mapping[str, object]:
        return self._groups

    def live(self, group: str) -> int:
        return len(self._groups[group].members) if group in self._groups else 0

    def replay(self, group: str, member_id: str, stored: tuple[Generation, ClassicMember] | None) -> None:
        if stored is None:
            self._replayed.pop((group, member_id), None)
        else:
            self._replayed[group, member_id] = stored

    def start(self, now: float) -> None:
        by_group: dict[str, list[tuple[Generation, ClassicMember]]] = {}
        for key in sorted(self._replayed):
            by_group.setdefault(key[0], []).append(self._replayed.pop(key))
        for name, stored in by_group.items():
            self._groups[name] = ClassicGroup(name, self._journal)
            self._groups[name].restore(stored, now)

    def expire(self, now: float) -> None:
        for group in list(self._groups.values()):
            group.expire(now)
            self._keep(group)

    def deadlines(self) -> Iterator[float]:
        for group in self._groups.values():
            yield from group.deadlines()

    def join(self, join: Join, now: float) -> Ticket[Joined]:
        _check_join(join)
        group = self._group(join.group)
        ticket = group.join(join, now)
        self._keep(group)
        return ticket

    def sync(self, caller: MemberIdentity, assignments: Mapping[str, bytes], now: float) -> Ticket[bytes]:
        _check_size("an assignment", max(map(len, assignments.values()), default=0))
        return self._group(caller.group).sync(caller, assignments, now)

    def heartbeat(self, caller: MemberIdentity, now: float) -> None:
        self._group(caller.group).heartbeat(caller, now)

    def check_commit(self, caller: MemberIdentity, now: float, *, transactional: bool = False) -> None:
        self._group(caller.group).check_commit(caller, now, transactional=transactional)

    def leave(self, callers: Sequence[MemberIdentity], now: float) -> list[Rejected | None]:
        results: list[Rejected | None] = []
        for caller in callers:
            group = self._group(caller.group)
            try:
                group.leave(caller, now)
            except Rejected as rejected:
                results.append(rejected)
            else:
                results.append(None)
                self._keep(group)
        return results

    def view(self, name: str) -> ClassicView:
        """In a rebalance no protocol is in force, and the assignments are those of the last generation."""
        group = self._groups[name]
        stable = group.phase is Phase.STABLE
        members = [
            ClassicMemberView(
                m.id,
                m.instance_id,
                m.client_id,
                m.client_host,
                m.protocols[group.protocol] if stable else b"",
                m.assignment,
            )
            for m in group.members.values()
        ]
        return ClassicView(name, group.phase, group.protocol_type, group.protocol if stable else "", tuple(members))

    def state(self, name: str) -> GroupState:
        return GroupState.STABLE if self._groups[name].phase is Phase.STABLE else GroupState.REBALANCING

    def members(self, name: str) -> list[MemberView]:
        group = self._group(name)
        return [
            MemberView(m.id, m.instance_id, f"{m.client_id} (Kafka)", tuple(group.topics_of(m.protocols)), away=False)
            for _, m in sorted(group.members.items())
        ]

    def holders(self, name: str) -> dict[tuple[str, int], str]:
        """The member that the leader gave each topic's partition to."""
        group = self._group(name)
        if group.phase is not Phase.STABLE or group.protocol_type != CONSUMER:
            return {}
        return {key: m.id for m in group.members.values() for key in assigned_partitions(m.assignment)}

    def _group(self, name: str) -> ClassicGroup:
        limits.check_group_name(name)
        return self._groups.get(name) or ClassicGroup(name, self._journal)

    def _keep(self, group: ClassicGroup) -> None:
        if not group.is_vacant:
            self._groups[group.name] = group
            self.emptied.pop(group.name, None)
        elif self._groups.pop(group.name, None) is not None:
            self.emptied[group.name] = None
            if len(self.emptied) > _EMPTIED_KEPT:
                del self.emptied[next(iter(self.emptied))]


def outline(summary: Summary, *, has_members: bool = False) -> ClassicView:
    """A group that has no classic members, without its members."""
    return ClassicView(
        summary.name, _PHASES[summary.state], CONSUMER, consumer_state=summary.state if has_members else None
    )


def as_classic(view: GroupView) -> ClassicView:
    """A group that has no classic members, with any others that it has shown as classic consumers."""
    if not view.summary.members:
        return outline(view.summary)
    held: dict[str | None, dict[str, list[int]]] = {}
    for partition in view.partitions:
        held.setdefault(partition.member_id, {}).setdefault(partition.topic, []).append(partition.partition)
    members = [
        ClassicMemberView(
            m.id,
            m.instance_id,
            m.kafka.client_id if m.kafka else m.client_name,
            m.kafka.client_host if m.kafka else "",
            write_subscription(m.topics),
            write_assignment(held.get(m.id, {})),
        )
        for m in view.members
    ]
    return ClassicView(view.summary.name, _PHASES[view.summary.state], CONSUMER, "skidway", tuple(members))


def _check_join(join: Join) -> None:
    limits.check_name("instance id", join.instance_id, required=False)
    limits.check_name("protocol type", join.protocol_type, required=False)
    try:
        limits.session_timeout_ms(join.session_timeout_ms or -1)  # Here 0 does not stand for the default.
    except Fault as fault:
        raise Rejected(RejectionReason.BAD_SESSION_TIMEOUT, fault.message) from None
    if len(join.protocols) > MAX_PROTOCOLS:
        raise Fault(Code.LIMIT_EXCEEDED, f"a member offers {len(join.protocols)} protocols: offer {MAX_PROTOCOLS}")
    for name in join.protocols:
        limits.check_name("protocol name", name, required=False)
    _check_size("a subscription", sum(map(len, join.protocols.values())))


def _check_size(what: str, size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise Fault(
            Code.LIMIT_EXCEEDED,
            f"{what} has {size:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}: spread the topics over more groups",
        )
