"""The members of one group and the partitions that they hold.

A partition has at most one holder. It is granted only while it has none, and it loses its holder only when that member
leaves, is removed, or sends a heartbeat without it at an epoch no older than the revocation. The record that frees a
partition is always journalled before the one that grants it, so the same holds after a crash at any record. Nor is a
partition granted while a transaction may yet change its commit, or its next holder would repeat committed work.

A member's epoch rises with each change to its assignment. A heartbeat at an older epoch follows a lost reply: it keeps
the member alive, but confirms no revocation that the member cannot have seen.

A Kafka member lists its partitions only when they change, so a heartbeat without the list confirms nothing either. But
it will never list the loss of a partition that was granted and revoked between two of its heartbeats. It has one in
flight at a time, with the newest epoch that it knows, so every epoch that it passes through shows here before it learns
the next. A holding for which none has shown is therefore one that it never heard of, and needs no list to end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from skidway.coordinator.groups import limits
from skidway.coordinator.groups.assignor import RANGE, UNIFORM, assign, assign_ranges
from skidway.coordinator.groups.classic_model import Rejected, RejectionReason
from skidway.coordinator.groups.journal import Journal, Removal
from skidway.coordinator.groups.model import GroupState, Heartbeat, Holding, Member, Partition, TopicShape
from skidway.wire.errors import Code, Fault


class Membership:
    def __init__(
        self,
        group: str,
        journal: Journal,
        topics: Mapping[str, TopicShape],
        is_unstable: Callable[[str, Partition], bool],
    ) -> None:
        self._is_unstable = is_unstable
        self._group = group
        self._journal = journal
        self._topics = topics
        self.members: dict[str, Member] = {}
        self.holders: dict[Partition, Member] = {}
        self._target: dict[Partition, str] = {}
        self._waiting: dict[Partition, str] = {}  # The part of the target that has not been granted yet.

    def restore(self, members: Iterable[Member], now: float) -> None:
        """Takes over stored members. Their clocks start again, as when they last called is not stored."""
        for member in members:
            self.members[member.id] = member
            member.expires_at = now + member.session_timeout_ms / 1000
            for partition, holding in member.holdings.items():
                if self.holders.setdefault(partition, member) is not member:
                    raise RuntimeError(f"group {self._group!r} is stored with two holders of {partition}")
                holding.release_by = now + member.processing_timeout_ms / 1000
        self._rebalance(now)

    @property
    def live(self) -> int:
        return sum(not member.away for member in self.members.values())

    @property
    def state(self) -> GroupState:
        if not self.live:
            return GroupState.EMPTY
        settled = not self._waiting and len(self.holders) == len(self._target)
        return GroupState.STABLE if settled else GroupState.REBALANCING

    @property
    def target(self) -> Mapping[Partition, str]:
        return self._target

    @property
    def assignor(self) -> str:
        """The one that most members ask for, of those that ask."""
        votes = [member.kafka.assignor for member in self.members.values() if member.kafka]
        return RANGE if votes.count(RANGE) > votes.count(UNIFORM) else UNIFORM

    def instance(self, instance_id: str) -> Member | None:
        return next((m for m in self.members.values() if instance_id and m.instance_id == instance_id), None)

    def awaits_partitions(self, member_id: str) -> bool:
        return member_id in self._waiting.values()

    def find(self, member_id: str, epoch: int | None = None) -> Member:
        """The live member, provided that it has had `epoch`; 0 stands for one that has seen no reply yet."""
        member = self.members.get(member_id)
        if member is None or member.away or (epoch and not member.joined_epoch <= epoch <= member.epoch):
            raise fenced(self._group, member_id)
        return member

    def heartbeat(self, beat: Heartbeat, now: float) -> None:
        topics = tuple(sorted(set(beat.topics)))
        known = self.members.get(beat.member_id)
        if beat.epoch == 0 and (known is None or (known.away and beat.kafka)):
            self._join(beat, topics, now)
            return
        member = self.find(beat.member_id, beat.epoch)
        member.expires_at = now + member.session_timeout_ms / 1000
        member.positions = {key: offset for key, offset in (beat.owned or {}).items() if key in member.holdings}
        resubscribed, noted = topics != member.topics, False
        if beat.kafka and member.kafka:
            resubscribed |= beat.kafka.assignor != member.kafka.assignor
            noted = (member.kafka, member.processing_timeout_ms) != (beat.kafka, beat.processing_timeout_ms)
            member.kafka, member.processing_timeout_ms = beat.kafka, beat.processing_timeout_ms
            noted |= _confirm(member, beat.epoch)
        released = [key for key, held in member.holdings.items() if held.revoked_epoch and _releases(beat, key, held)]
        if released or resubscribed or noted:
            member.topics = topics
            self._free(member, released)
            self._store(member)
            if resubscribed:
                self._rebalance(now)
            else:
                self.grant()

    def leave(self, member_id: str, now: float, *, for_good: bool) -> None:
        member = self.members.get(member_id)
        if member is None:
            return
        if for_good or not member.instance_id:
            self._remove(member)
            self._rebalance(now)
        elif not member.away:
            member.away = True
            member.expires_at = now + member.session_timeout_ms / 1000
            member.positions = {}
            self._free(member, [key for key, holding in member.holdings.items() if holding.revoked_epoch])
            self._store(member)
            self.grant()

    def clear(self) -> None:
        for member in list(self.members.values()):
            self._remove(member)
        self._target, self._waiting = {}, {}

    def expire(self, now: float) -> None:
        overdue = [(member, reason) for member in self.members.values() if (reason := _overdue(member, now))]
        for member, reason in overdue:
            self._remove(member)
            self._journal.ready.expelled.append(Removal(self._group, member.id, reason))
        if overdue:
            self._rebalance(now)

    def deadlines(self) -> Iterator[float]:
        for member in self.members.values():
            yield member.expires_at
            yield from (holding.release_by for holding in member.holdings.values() if holding.revoked_epoch)

    def set_topics(self, topics: Mapping[str, TopicShape], changed: frozenset[str], now: float) -> None:
        self._topics = topics
        # A partition of a topic that nobody names any more may still be on its way out.
        if self.state is GroupState.REBALANCING or any(not changed.isdisjoint(m.topics) for m in self.members.values()):
            self._rebalance(now)

    def _join(self, beat: Heartbeat, topics: tuple[str, ...], now: float) -> None:
        before = self.instance(beat.instance_id)
        if before is not None and not before.away:
            raise Fault(
                Code.INSTANCE_IN_USE,
                f"instance {beat.instance_id!r} of group {self._group!r} is held by the live member "
                f"{before.client_name or before.id!r}: give each process its own instance id; if that member has "
                f"crashed, the id is free within its session timeout of {before.session_timeout_ms} ms",
            )
        if before is None and len(self.members) >= limits.MAX_MEMBERS_PER_GROUP:
            full = f"group {self._group!r} has {len(self.members)} members, which is the limit: stop some of them"
            raise Rejected(RejectionReason.GROUP_FULL, full) if beat.kafka else Fault(Code.LIMIT_EXCEEDED, full)
        epoch = self._journal.next_epoch()
        session_ms = limits.session_timeout_ms(beat.session_timeout_ms)
        member = Member(
            id=beat.member_id,
            joined_epoch=epoch,
            epoch=epoch,
            topics=topics,
            instance_id=beat.instance_id,
            client_name=beat.client_name,
            session_timeout_ms=session_ms,
            processing_timeout_ms=limits.processing_timeout_ms(beat.processing_timeout_ms),
            kafka=beat.kafka,
            expires_at=now + session_ms / 1000,
        )
        if before is not None:
            inherited = [key for key in sorted(before.holdings) if not self._is_unstable(self._group, key)]
            self._remove(before)
            for partition in inherited:
                member.holdings[partition] = Holding(epoch)
                self.holders[partition] = member
        self.members[member.id] = member
        self._store(member)
        self._rebalance(now)

    def _rebalance(self, now: float) -> None:
        keeping = {key: m.id for key, m in self.holders.items() if not m.holdings[key].revoked_epoch}
        if self.assignor == RANGE:
            in_order = sorted(self.members.values(), key=lambda m: (m.instance_id or m.id, m.id))
            self._target = assign_ranges([(m.id, m.topics) for m in in_order], self._topics)
        else:
            self._target = assign({m.id: m.topics for m in self.members.values()}, self._topics, keeping)
        self._waiting = {key: member_id for key, member_id in self._target.items() if keeping.get(key) != member_id}
        existing = {shape.id for shape in self._topics.values()}
        for member in self.members.values():
            losing = [key for key in member.holdings if key in keeping and self._target.get(key) != member.id]
            # Nobody can be working on what an absent member holds, and nobody else will get a deleted topic.
            dropped = losing if member.away else []
            dropped = sorted({*dropped, *(key for key in member.holdings if key.topic_id not in existing)})
            if not losing and not dropped:
                continue
            member.epoch = self._journal.next_epoch()
            for partition in losing:
                member.holdings[partition].revoked_epoch = member.epoch
                member.holdings[partition].release_by = now + member.processing_timeout_ms / 1000
            self._free(member, dropped)
            self._store(member)
        self.grant()

    def grant(self) -> None:
        grants: dict[str, list[Partition]] = {}
        for partition, member_id in self._waiting.items():
            if partition not in self.holders and not self._is_unstable(self._group, partition):
                grants.setdefault(member_id, []).append(partition)
        for member_id, partitions in grants.items():
            member = self.members[member_id]
            member.epoch = self._journal.next_epoch()
            for partition in partitions:
                member.holdings[partition] = Holding(member.epoch)
                self.holders[partition] = member
                del self._waiting[partition]
            self._store(member)

    def _free(self, member: Member, partitions: list[Partition]) -> None:
        for partition in partitions:
            del member.holdings[partition]
            del self.holders[partition]

    def _remove(self, member: Member) -> None:
        self._free(member, list(member.holdings))
        del self.members[member.id]
        self._journal.member(self._group, member.id, None)

    def _store(self, member: Member) -> None:
        self._journal.member(self._group, member.id, member)


def _confirm(member: Member, epoch: int) -> bool:
    """Notes the holdings that a Kafka member had at this epoch. Returns whether any is new."""
    news = [
        holding
        for holding in member.holdings.values()
        if not holding.confirmed and holding.granted_epoch <= epoch and not 0 < holding.revoked_epoch <= epoch
    ]
    for holding in news:
        holding.confirmed = True
    return bool(news)


def _releases(beat: Heartbeat, partition: Partition, revoked: Holding) -> bool:
    if beat.epoch < revoked.revoked_epoch:
        return beat.epoch == 0 and beat.kafka is not None  # It drops everything before it joins again.
    return not revoked.confirmed if beat.owned is None else partition not in beat.owned


def _overdue(member: Member, now: float) -> str | None:
    if member.expires_at <= now:
        return f"{'did not return' if member.away else 'sent no heartbeat'} within {member.session_timeout_ms} ms"
    if any(holding.revoked_epoch and holding.release_by <= now for holding in member.holdings.values()):
        return f"did not give up a partition within {member.processing_timeout_ms} ms"
    return None


def fenced(group: str, member_id: str) -> Fault:
    return Fault(
        Code.FENCED_MEMBER,
        f"member {member_id!r} is not in group {group!r}: it left, missed its session timeout, or took longer than its "
        "processing timeout to give up a partition; drop its partitions and join again with a new member id",
    )
