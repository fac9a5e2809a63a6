"""The members of one group that speaks Kafka's classic protocol.

A rebalance has two rounds. While JOINING, joins are held until every member has sent one; then the generation rises,
and the leader alone is told who is there. While SYNCING, syncs are held until the leader's brings the assignment, which
is stored before anybody hears of it. A member whose request is being held sends no heartbeats, so it cannot expire.

Only whole generations, and removals, are stored. A new coordinator that finds exactly the members of one generation
carries on with it; one that finds anything else starts a rebalance.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from skidway.coordinator.groups import limits
from skidway.coordinator.groups.classic_model import (
    Candidate,
    ClassicMember,
    Generation,
    Join,
    Joined,
    MemberIdentity,
    Phase,
    Rejected,
    RejectionReason,
    Ticket,
)
from skidway.coordinator.groups.consumer_protocol import CONSUMER, subscribed_topics
from skidway.coordinator.groups.journal import Journal, Removal
from skidway.coordinator.groups.records import classic_record

INITIAL_DELAY = 0.5
"""The least that an empty group's first round of joins lasts. Clients count on it to have their topics' metadata before
they lead. Without it kafka-python assigns nothing, joins again, and can stall for good if a short poll ends meanwhile.
"""

_MIN_ROUND_MS = 500


class ClassicGroup:
    def __init__(self, name: str, journal: Journal) -> None:
        self.name = name
        self.phase = Phase.EMPTY
        self.members: dict[str, ClassicMember] = {}
        self.protocol_type = ""
        self.protocol = ""
        self._journal = journal
        self._generation = 0
        self._leader = ""
        self._invited: dict[str, float] = {}  # Ids handed out and not yet used, with when each lapses.
        self._round_ends_at: float | None = None
        self._delayed_until: float | None = None

    @property
    def is_vacant(self) -> bool:
        return not self.members and not self._invited

    def restore(self, stored: Sequence[tuple[Generation, ClassicMember]], now: float) -> None:
        newest = max(generation for generation, _ in stored)
        self._generation, size, self.protocol_type, self.protocol, self._leader = newest
        self.phase = Phase.STABLE
        for generation, member in stored:
            self.members[member.id] = member
            member.is_stored = True
            _renew(member, now)
            if generation.number != newest.number:  # What it offered then may have nothing in common with the rest.
                self._remove(member, self._unknown(member.id), now)
        if not len(stored) == len(self.members) == size:
            self._rebalance(now)

    def join(self, join: Join, now: float) -> Ticket[Joined]:
        if not join.member_id or (join.member_id in self._invited and not join.instance_id):
            return self._admit(join, now)
        member = self._find(MemberIdentity(self.name, join.member_id, instance_id=join.instance_id))
        self._check_protocols(join, member)
        unchanged = list(member.protocols.items()) == list(join.protocols.items())
        _renew(member, now)
        # A leader joins again to ask for a rebalance, when it sees new partitions. Another member has lost our reply.
        if unchanged and (self.phase is Phase.SYNCING or (self.phase is Phase.STABLE and member.id != self._leader)):
            return Ticket(self.name, member.id, self._joined(member))
        member.protocols = join.protocols
        member.session_timeout_ms, member.rebalance_timeout_ms = join.session_timeout_ms, join.rebalance_timeout_ms
        return self._hold_join(member, join, now)

    def sync(self, caller: MemberIdentity, assignments: Mapping[str, bytes], now: float) -> Ticket[bytes]:
        member = self._check(caller)
        if caller.protocol_type not in (None, self.protocol_type) or caller.protocol not in (None, self.protocol):
            message = f"group {self.name!r} uses the protocol {self.protocol!r} of type {self.protocol_type!r}"
            raise Rejected(RejectionReason.NO_COMMON_PROTOCOL, message)
        _renew(member, now)
        if self.phase is Phase.JOINING:
            raise self._rebalancing()
        ticket: Ticket[bytes] = Ticket(self.name, member.id)
        self._answer_sync(member, self._rebalancing(), now)
        member.sync, member.must_sync = ticket, False
        if self.phase is Phase.STABLE:
            self._answer_sync(member, member.assignment, now)
        elif member.id == self._leader:
            self.phase = Phase.STABLE
            for other in self.members.values():
                other.assignment = assignments.get(other.id, b"")
                self._store(other)
                self._answer_sync(other, other.assignment, now)
        return ticket

    def heartbeat(self, caller: MemberIdentity, now: float) -> None:
        _renew(self._check(caller), now)
        if self.phase is Phase.JOINING:
            raise self._rebalancing()

    def check_commit(self, caller: MemberIdentity, now: float, *, transactional: bool = False) -> None:
        """Members commit what they are giving up while the group is JOINING; once it is SYNCING they own nothing."""
        member = self._check(caller)
        if self.phase is Phase.SYNCING and not transactional:  # Kafka's producers would take this for fatal.
            raise self._rebalancing()
        _renew(member, now)

    def leave(self, caller: MemberIdentity, now: float) -> None:
        """An operator removes a static member by its instance id alone."""
        if self._invited.pop(caller.member_id, None) is not None:
            self._finish_joining_if_all_came(now)
            return
        holder = None if caller.member_id else self._instance(caller.instance_id)
        self._remove(holder or self._find(caller), self._unknown(caller.member_id), now)
        self._rebalance(now)

    def expire(self, now: float) -> None:
        self._invited = {member_id: at for member_id, at in self._invited.items() if at > now}
        if self._delayed_until is not None and self._delayed_until <= now:
            self._delayed_until = None
        round_over = self._round_ends_at is not None and self._round_ends_at <= now
        overdue = [(m, reason) for m in self.members.values() if (reason := self._overdue(m, round_over, now))]
        for member, reason in overdue:
            self._remove(member, self._unknown(member.id), now)
            self._journal.ready.expelled.append(Removal(self.name, member.id, reason))
        if round_over and self.phase is Phase.JOINING:
            self._finish_joining(now)
        elif overdue:
            self._rebalance(now)
        else:
            self._round_ends_at = None if round_over else self._round_ends_at
            self._finish_joining_if_all_came(now)

    def deadlines(self) -> Iterator[float]:
        yield from self._invited.values()
        yield from (m.expires_at for m in self.members.values() if m.join is None and m.sync is None)
        yield from (at for at in (self._round_ends_at, self._delayed_until) if at is not None)

    def topics_of(self, protocols: Mapping[str, bytes]) -> list[str]:
        if self.protocol_type != CONSUMER:
            return []
        return sorted(set(subscribed_topics(protocols.get(self.protocol) or next(iter(protocols.values())))))

    def _admit(self, join: Join, now: float) -> Ticket[Joined]:
        before = self._instance(join.instance_id)
        self._check_protocols(join, before)
        invited = self._invited.pop(join.member_id, None) is not None
        if not invited and before is None and len(self.members) + len(self._invited) >= limits.MAX_MEMBERS_PER_GROUP:
            raise Rejected(
                RejectionReason.GROUP_FULL, f"group {self.name!r} has {limits.MAX_MEMBERS_PER_GROUP} members, the limit"
            )
        member_id = join.member_id or join.fresh_id
        if not invited and join.id_first and not join.instance_id:
            self._invited[member_id] = now + join.session_timeout_ms / 1000
            self._journal.ready.changed.append((self.name, member_id))
            return Ticket(self.name, member_id, Joined(member_id))
        member = self.members[member_id] = ClassicMember(
            member_id,
            join.instance_id,
            join.client_id,
            join.client_host,
            join.session_timeout_ms,
            join.rebalance_timeout_ms,
            join.protocols,
        )
        _renew(member, now)
        if before is None:
            return self._hold_join(member, join, now)

        self._remove(before, self._replaced(join.instance_id), now)
        member.assignment, leader = before.assignment, self._leader
        if leader == before.id:
            self._leader = member_id
        if (
            self.phase is not Phase.STABLE
            or (join.protocol_type, self._vote()) != (self.protocol_type, self.protocol)
            or self.topics_of(before.protocols) != self.topics_of(member.protocols)
        ):
            return self._hold_join(member, join, now)
        for other in self.members.values() if leader == before.id else [member]:
            self._store(other)
        if leader == before.id and join.can_skip_assignment:
            return Ticket(self.name, member_id, self._joined(member)._replace(skip_assignment=True))
        # It is told the old leader's id, so that it does not work out an assignment that nobody would receive.
        return Ticket(self.name, member_id, Joined(member_id, self._generation, self.protocol, leader))

    def _hold_join(self, member: ClassicMember, join: Join, now: float) -> Ticket[Joined]:
        ticket: Ticket[Joined] = Ticket(self.name, member.id)
        self.protocol_type = join.protocol_type
        self._answer_join(member, self._rebalancing(), now)
        member.join = ticket
        self._journal.ready.changed.append((self.name, member.id))
        self._rebalance(now)
        return ticket

    def _rebalance(self, now: float) -> None:
        if self.phase is Phase.EMPTY:
            self._delayed_until = now + INITIAL_DELAY
        if self.phase is not Phase.JOINING:
            self.phase = Phase.JOINING
            for member in self.members.values():
                self._answer_sync(member, self._rebalancing(), now)
            self._start_round(now)
        self._finish_joining_if_all_came(now)

    def _start_round(self, now: float) -> None:
        self._round_ends_at = (
            now + max([_MIN_ROUND_MS, *(m.rebalance_timeout_ms for m in self.members.values())]) / 1000
        )

    def _finish_joining_if_all_came(self, now: float) -> None:
        everyone = not self._invited and all(member.join is not None for member in self.members.values())
        if self.phase is Phase.JOINING and ((everyone and self._delayed_until is None) or not self.members):
            self._finish_joining(now)

    def _finish_joining(self, now: float) -> None:
        """A static member that has not joined stays in, and is assigned partitions, until its session ends."""
        present = [member for member in self.members.values() if member.join is not None]
        self._delayed_until = None
        if not self.members:
            self.phase, self.protocol, self._round_ends_at = Phase.EMPTY, "", None
            return
        if not present:
            self._start_round(now)
            return
        self.phase, self.protocol = Phase.SYNCING, self._vote()
        self._generation += 1
        self._start_round(now)
        if not any(member.id == self._leader for member in present):
            self._leader = present[0].id
        for member in self.members.values():
            member.must_sync = True
            self._answer_join(member, self._joined(member), now)

    def _vote(self) -> str:
        """Each member votes for its favourite among the protocols that all have."""
        offers = [member.protocols for member in self.members.values()]
        common = [name for name in offers[0] if all(name in offer for offer in offers)]
        votes = Counter(next(name for name in offer if name in common) for offer in offers)
        return max(common, key=votes.__getitem__)

    def _joined(self, member: ClassicMember) -> Joined:
        members = self.members.values() if member.id == self._leader else ()
        candidates = tuple(Candidate(m.id, m.instance_id, m.protocols[self.protocol]) for m in members)
        return Joined(member.id, self._generation, self.protocol, self._leader, candidates)

    def _overdue(self, member: ClassicMember, round_over: bool, now: float) -> str | None:
        if member.join is not None or member.sync is not None:
            return None
        if member.expires_at <= now:
            return f"sent no heartbeat within {member.session_timeout_ms} ms"
        if round_over and (not member.instance_id if self.phase is Phase.JOINING else member.must_sync):
            return "did not take part in a rebalance within the rebalance timeout (max.poll.interval.ms)"
        return None

    def _answer_join(self, member: ClassicMember, reply: Joined | Rejected, now: float) -> None:
        if member.join is not None:
            member.join.reply, member.join = reply, None
            self._answered(member, now)

    def _answer_sync(self, member: ClassicMember, reply: bytes | Rejected, now: float) -> None:
        if member.sync is not None:
            member.sync.reply, member.sync = reply, None
            self._answered(member, now)

    def _answered(self, member: ClassicMember, now: float) -> None:
        _renew(member, now)
        self._journal.ready.changed.append((self.name, member.id))

    def _store(self, member: ClassicMember) -> None:
        generation = Generation(self._generation, len(self.members), self.protocol_type, self.protocol, self._leader)
        member.is_stored = True
        self._journal.ready.records.append(classic_record(self.name, member.id, (generation, member)))
        self._journal.ready.changed.append((self.name, member.id))

    def _remove(self, member: ClassicMember, reply: Rejected, now: float) -> None:
        self._answer_join(member, reply, now)
        self._answer_sync(member, reply, now)
        del self.members[member.id]
        if member.is_stored:
            self._journal.ready.records.append(classic_record(self.name, member.id, None))
        self._journal.ready.changed.append((self.name, member.id))

    def _instance(self, instance_id: str) -> ClassicMember | None:
        return next((m for m in self.members.values() if m.instance_id == instance_id), None) if instance_id else None

    def _find(self, caller: MemberIdentity) -> ClassicMember:
        member = self._instance(caller.instance_id) if caller.instance_id else self.members.get(caller.member_id)
        if member is None:
            raise self._unknown(caller.member_id)
        if member.id != caller.member_id:
            raise self._replaced(caller.instance_id)
        return member

    def _check(self, caller: MemberIdentity) -> ClassicMember:
        member = self._find(caller)
        if caller.generation != self._generation:
            message = f"group {self.name!r} is at generation {self._generation}, not {caller.generation}: join again"
            raise Rejected(RejectionReason.OTHER_GENERATION, message)
        return member

    def _check_protocols(self, join: Join, own: ClassicMember | None) -> None:
        """Keeps a protocol that every member has. What the member itself offered before does not bind it."""
        others = [member for member in self.members.values() if member is not own]
        shared = any(all(name in member.protocols for member in others) for name in join.protocols)
        if not shared or not join.protocol_type or (others and join.protocol_type != self.protocol_type):
            raise Rejected(
                RejectionReason.NO_COMMON_PROTOCOL,
                f"the members of group {self.name!r} have no protocol in common with this one: give them all the same "
                "partition.assignment.strategy",
            )

    def _unknown(self, member_id: str) -> Rejected:
        return Rejected(
            RejectionReason.UNKNOWN_MEMBER, f"member {member_id[:300]!r} is not in group {self.name!r}: join again"
        )

    def _replaced(self, instance_id: str) -> Rejected:
        return Rejected(
            RejectionReason.REPLACED, f"another process has joined group {self.name!r} as instance {instance_id!r}"
        )

    def _rebalancing(self) -> Rejected:
        return Rejected(RejectionReason.REBALANCING, f"group {self.name!r} is rebalancing: join again")


def _renew(member: ClassicMember, now: float) -> None:
    member.expires_at = now + member.session_timeout_ms / 1000
