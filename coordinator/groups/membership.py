"""The members of one group and the partitions that they hold.

A partition has at most one holder. It is granted only while it has none, and it loses its holder only when that member
leaves, is removed, or sends a heartbeat without it at an epoch no older than the revocation. The record that frees a
partition is always journalled before the one that grants it, so the same holds after a crash at any record.

A member's epoch rises with each change to its assignment. A heartbeat at an older epoch follows a lost reply: it keeps
the member alive, but confirms no revocation that the member cannot have seen.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from skidway.coordinator.groups import limits
from skidway.coordinator.groups.assignor import assign
from skidway.coordinator.groups.journal import Journal, Removal
from skidway.coordinator.groups.model import GroupState, Heartbeat, Holding, Member, Partition, TopicShape
from skidway.wire.errors import Code, Fault


class Membership:
    def __init__(self, group: str, journal: Journal, topics: Mapping[str, TopicShape]) -> None:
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
        if beat.epoch == 0 and beat.member_id not in self.members:
            self._join(beat, topics, now)
            return
        member = self.find(beat.member_id, beat.epoch)
        member.expires_at = now + member.session_timeout_ms / 1000
        member.positions = {key: offset for key, offset in beat.owned.items() if key in member.holdings}
        released = [
            partition
            for partition, holding in member.holdings.items()
            if 0 < holding.revoked_epoch <= beat.epoch and partition not in beat.owned
        ]
        resubscribed = topics != member.topics
        if released or resubscribed:
            member.topics = topics
            self._free(member, released)
            self._store(member)
            if resubscribed:
                self._rebalance(now)
            else:
                self._grant()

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
            self._grant()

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
        before = next((m for m in self.members.values() if m.instance_id and m.instance_id == beat.instance_id), None)
        if before is not None and not before.away:
            raise Fault(
                Code.INSTANCE_IN_USE,
                f"instance {beat.instance_id!r} of group {self._group!r} is held by the live member "
                f"{before.client_name or before.id!r}: give each process its own instance id; if that member has "
                f"crashed, the id is free within its session timeout of {before.session_timeout_ms} ms",
            )
        if before is None and len(self.members) >= limits.MAX_MEMBERS_PER_GROUP:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"group {self._group!r} has {len(self.members)} members, which is the limit: stop some of them",
            )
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
            expires_at=now + session_ms / 1000,
        )
        if before is not None:
            inherited = sorted(before.holdings)
            self._remove(before)
            for partition in inherited:
                member.holdings[partition] = Holding(epoch)
                self.holders[partition] = member
        self.members[member.id] = member
        self._store(member)
        self._rebalance(now)

    def _rebalance(self, now: float) -> None:
        keeping = {key: m.id for key, m in self.holders.items() if not m.holdings[key].revoked_epoch}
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
        self._grant()

    def _grant(self) -> None:
        grants: dict[str, list[Partition]] = {}
        for partition, member_id in self._waiting.items():
            if partition not in self.holders:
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
