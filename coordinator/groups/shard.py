"""The groups that live in one partition of the commits topic.

This is a state machine as `coordinator.state_machine` describes. A coordinator that was replaced without knowing it can
go on answering heartbeats for PROBE_INTERVAL, so `start` adds that much to every session.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from skidway.coordinator.groups import kafka_members, limits, records
from skidway.coordinator.groups.classic_groups import ClassicGroups, as_classic, outline
from skidway.coordinator.groups.classic_model import (
    ClassicView,
    Join,
    Joined,
    MemberIdentity,
    Rejected,
    RejectionReason,
    Ticket,
)
from skidway.coordinator.groups.commits import Commits
from skidway.coordinator.groups.journal import Journal, Ready
from skidway.coordinator.groups.kafka_members import KafkaAssignment, KafkaGroupView, KafkaHeartbeat
from skidway.coordinator.groups.membership import Membership, fenced
from skidway.coordinator.groups.model import (
    Assigned,
    Assignment,
    Commit,
    GroupView,
    Heartbeat,
    Member,
    MemberView,
    Offset,
    Partition,
    PartitionView,
    Summary,
    TopicShape,
    Verification,
)
from skidway.coordinator.groups.pending import PendingCommits
from skidway.coordinator.groups.retention import Retention
from skidway.coordinator.state_machine import PROBE_INTERVAL, StateRecord
from skidway.wire.errors import Code, Fault

_LEAVERS_KEPT = 1024


class Shard:
    def __init__(self, commit_retention: float | None = None) -> None:
        self._journal = Journal()
        self._retention = Retention(self._journal, commit_retention)
        self._commits = Commits(self._journal)
        self.pending = PendingCommits(self._journal, self._commits)
        self.classic = ClassicGroups(self._journal)  # A group has live members there or in a membership, never both.
        self._memberships: dict[str, Membership] = {}  # Only those with members.
        self._replayed: dict[tuple[str, str], Member] = {}
        self._topics: Mapping[str, TopicShape] = {}
        self._names: dict[str, str] = {}  # By topic id.
        # A join can be overtaken by its own leave, and would then hold partitions for a whole session.
        self._leavers: dict[tuple[str, str], None] = {}

    def replay(self, record: StateRecord) -> None:
        change = records.decode(record)
        if isinstance(change, records.CommitChange):
            self._commits.replay(*change)
        elif isinstance(change, records.ClassicChange):
            self.classic.replay(*change)
        elif isinstance(change, records.IdleChange):
            self._retention.replay(*change)
        elif isinstance(change, records.PendingChange):
            self.pending.replay(*change)
        elif change is not None and change.member is not None:
            self._replayed[change.group, change.member_id] = change.member
        elif change is not None:
            self._replayed.pop((change.group, change.member_id), None)

    def start(self, topics: Mapping[str, TopicShape], log_end_offset: int, now: float) -> None:
        """`topics` must be no older than any that an earlier coordinator had, or commits on newer ones are deleted."""
        self._journal.epoch = log_end_offset
        self._set_topics(topics)
        self._commits.keep_only(self._names)
        by_group: dict[str, list[Member]] = {}
        for (group, _), member in sorted(self._replayed.items()):
            by_group.setdefault(group, []).append(member)
        self._replayed.clear()
        for group, members in by_group.items():
            self._memberships[group] = self._membership(group)
            self._memberships[group].restore(members, now + PROBE_INTERVAL)
        self.classic.start(now + PROBE_INTERVAL)
        self.pending.start(now)
        self._expire_commits(now)

    def take(self) -> Ready:
        return self._journal.take()

    def set_topics(self, topics: Mapping[str, TopicShape], now: float) -> None:
        changed = frozenset(name for name, _ in topics.items() ^ self._topics.items())
        if not changed:
            return
        deleted = any(name in self._topics for name in changed)
        self._set_topics(topics)
        if deleted:
            self._commits.keep_only(self._names)
        for membership in self._memberships.values():
            membership.set_topics(topics, changed, now)

    def expire(self, now: float) -> None:
        for group, membership in list(self._memberships.items()):
            membership.expire(now)
            self._forget_if_empty(group)
        self.classic.expire(now)
        self.pending.expire(now)
        if self._retention.is_due(now):
            self._expire_commits(now)

    def next_deadline(self) -> float | None:
        """When to call `expire`. Only an event that changes a member or ends a transaction can bring it forward."""
        memberships = (membership.deadlines() for membership in self._memberships.values())
        others = (self.classic.deadlines(), self._retention.deadlines(), self.pending.deadlines())
        return min(chain(*others, *memberships), default=None)

    def heartbeat(self, beat: Heartbeat, now: float) -> int:
        """Returns the member's epoch. If that is the one it sent, it has nothing new to learn from `assignment`."""
        limits.check_heartbeat(beat)
        if (beat.group, beat.member_id) in self._leavers:
            raise fenced(beat.group, beat.member_id)
        if beat.epoch == 0:
            self._admit(beat.group)
        membership = self._membership(beat.group)
        membership.heartbeat(beat, now)
        self._memberships[beat.group] = membership
        return membership.members[beat.member_id].epoch

    def subscription(self, beat: KafkaHeartbeat) -> tuple[tuple[str, ...], str]:
        return kafka_members.subscription(self._membership(beat.group), beat)

    def heartbeat_kafka(self, beat: KafkaHeartbeat, matched: Sequence[str], now: float) -> KafkaAssignment:
        """For one that has passed `kafka_members.check`."""
        if beat.epoch == kafka_members.JOIN:
            self._admit(beat.group)
        membership = self._memberships[beat.group] = self._membership(beat.group)
        try:
            return kafka_members.heartbeat(membership, beat, matched, now)
        finally:
            self._forget_if_empty(beat.group)

    def check_kafka_member(self, caller: MemberIdentity) -> None:
        if self._membership(caller.group).live:
            kafka_members.identify(self._memberships[caller.group], caller.member_id, caller.generation)

    def describe_kafka(self, group: str) -> KafkaGroupView:
        if group not in self._memberships or self.classic.live(group):
            raise Fault(Code.UNKNOWN_GROUP, f"group {group!r} has no members whose partitions the broker assigns")
        return kafka_members.view(self._memberships[group], self._names)

    def member(self, group: str, member_id: str) -> Member:
        return self._membership(group).find(member_id)

    def assignment(self, group: str, member_id: str) -> Assignment:
        member = self.member(group, member_id)
        partitions = [
            Assigned(self._names[key.topic_id], key.topic_id, key.number, self._commits.offset(group, key))
            for key, holding in member.holdings.items()
            if not holding.revoked_epoch
        ]
        return Assignment(
            epoch=member.epoch,
            partitions=tuple(sorted(partitions, key=lambda assigned: (assigned.topic, assigned.partition))),
            missing_topics=tuple(name for name in member.topics if name not in self._topics),
            more_coming=self._memberships[group].awaits_partitions(member_id),
        )

    def leave(self, group: str, member_id: str, now: float, *, for_good: bool = False) -> None:
        limits.check_group_name(group)
        limits.check_name("member id", member_id)
        self._membership(group).leave(member_id, now, for_good=for_good)
        self._forget_if_empty(group)
        self._leavers[group, member_id] = None
        if len(self._leavers) > _LEAVERS_KEPT:
            del self._leavers[next(iter(self._leavers))]

    def commit(
        self, group: str, member_id: str, epoch: int, offsets: Sequence[Offset], wall_ms: int, *, whole: bool = False
    ) -> list[Fault | None]:
        """Stores the offsets that the caller may commit, and says why not for each of the rest.

        An empty `member_id` commits from outside the group. With `whole`, one refusal raises and nothing is stored.
        """
        limits.check_group_name(group)
        limits.check_name("member id", member_id, required=False)
        member = None
        if member_id:
            member = self._membership(group).find(member_id, epoch)
        else:
            self._check_empty(group, "its commits can be set only by them")
            self._check_room(group)
        results: list[Fault | None] = []
        accepted: dict[Partition, Commit] = {}
        for offset in offsets:
            try:
                partition = self._check_offset(offset)
                if member is not None:
                    _check_holds(group, member, epoch, partition, offset.topic)
            except Fault as fault:
                if whole:
                    raise
                results.append(fault)
            else:
                accepted[partition] = Commit(offset.offset, offset.leader_epoch, offset.metadata, wall_ms)
                results.append(None)
        for partition, commit in accepted.items():
            self._retention.reset(group)
            self._commits.put(group, partition, commit)
        self._supersede(group, accepted)
        return results

    def stage(
        self, transaction: Verification, group: str, member_id: str, epoch: int, offsets: Sequence[Offset], wall_ms: int
    ) -> None:
        """As `commit` with `whole`, but inside a transaction, which needs no member even in a live group."""
        limits.check_group_name(group)
        limits.check_name("member id", member_id, required=False)
        member = self._membership(group).find(member_id, epoch) if member_id else None
        commits = {}
        for offset in offsets:
            partition = self._check_offset(offset)
            if member is not None:
                _check_holds(group, member, epoch, partition, offset.topic)
            commits[partition] = Commit(offset.offset, offset.leader_epoch, offset.metadata, wall_ms)
        self._stage(transaction, group, commits, wall_ms)

    def stage_classic(
        self, transaction: Verification, caller: MemberIdentity, offsets: Sequence[Offset], now: float, wall_ms: int
    ) -> list[Fault | None]:
        """The same for Kafka's producers, which name a member only from KIP-447 on. Each offset fails alone."""
        limits.check_group_name(caller.group)
        is_named = caller.generation >= 0 or caller.member_id or caller.instance_id
        check_owner = self._identify_kafka(caller, now, transactional=True) if is_named else None
        results: list[Fault | None] = []
        commits = {}
        for offset in offsets:
            try:
                partition = self._check_offset(offset)
                if check_owner is not None:
                    check_owner(partition)
            except Fault as fault:
                results.append(fault)
            else:
                commits[partition] = Commit(offset.offset, offset.leader_epoch, offset.metadata, wall_ms)
                results.append(None)
        self._stage(transaction, caller.group, commits, wall_ms)
        return results

    def end_transaction(self, group: str, transaction: Verification, commit: bool, now: float) -> None:
        self._retention.reset(group)
        self.pending.end(group, transaction, commit, self._names, now)
        self._membership(group).grant()

    def unstable(self, group: str) -> set[tuple[str, int]]:
        """The partitions, by topic name, whose commit an unfinished transaction may yet change."""
        return {(self._names[p.topic_id], p.number) for p in self.pending.unstable(group) if p.topic_id in self._names}

    def join_classic(self, join: Join, now: float) -> Ticket[Joined]:
        _check_protocol(
            join.group, self._membership(join.group).live, "Skidway's gRPC protocol or group.protocol=consumer"
        )
        self._check_room(join.group)
        self._retention.reset(join.group)
        return self.classic.join(join, now)

    def commit_classic(
        self, caller: MemberIdentity, offsets: Sequence[Offset], now: float, wall_ms: int
    ) -> list[Fault | None]:
        """For Kafka's members of either protocol, to whom a negative offset means "no commit".

        In a classic group ownership is not checked, as only the members know it.
        """
        group = caller.group
        limits.check_group_name(group)
        check_owner = self._identify_kafka(caller, now)
        self._check_room(group)
        results: list[Fault | None] = []
        accepted = []
        for offset in offsets:
            try:
                partition = self._check_offset(replace(offset, offset=0))
                if check_owner is not None:
                    check_owner(partition)
            except Fault as fault:
                results.append(fault)
                continue
            commit = Commit(offset.offset, offset.leader_epoch, offset.metadata, wall_ms)
            self._retention.reset(group)
            self._commits.put(group, partition, commit if offset.offset >= 0 else None)
            accepted.append(partition)
            results.append(None)
        self._supersede(group, accepted)
        return results

    def delete_commits(
        self, group: str, partitions: Sequence[tuple[str, int]], *, must_exist: bool = True
    ) -> list[Fault | None]:
        """Of topics that no member reads."""
        if must_exist:
            self._check_exists(group)
        read = {topic for member in self._members(group) if not member.away for topic in member.topics}
        results: list[Fault | None] = []
        for topic, number in partitions:
            try:
                partition = self._check_offset(Offset(topic, number, 0))
                if topic in read:
                    raise Rejected(
                        RejectionReason.SUBSCRIBED, f"group {group!r} reads topic {topic!r}: stop its consumers first"
                    )
            except Fault as fault:
                results.append(fault)
                continue
            if partition in self._commits.of(group):
                self._commits.put(group, partition, None)
            self._supersede(group, [partition])
            results.append(None)
        return results

    def describe_classic(self, group: str) -> ClassicView:
        return self.classic.view(group) if self.classic.live(group) else as_classic(self.describe(group))

    def outlines(self, groups: Sequence[str] | None = None) -> list[ClassicView]:
        live, view = self.classic.live, self.classic.view
        return [
            view(s.name) if live(s.name) else outline(s, has_members=s.name in self._memberships)
            for s in self.summaries(groups)
        ]

    def commits(self, group: str) -> list[Offset]:
        limits.check_group_name(group)
        offsets = [
            Offset(self._names[key.topic_id], key.number, held.offset, key.topic_id, held.metadata, held.leader_epoch)
            for key, held in self._commits.of(group).items()
        ]
        return sorted(offsets, key=lambda offset: (offset.topic, offset.partition))

    def delete(self, group: str) -> None:
        if group not in self.classic.emptied:
            self._check_exists(group)
        self._check_empty(group, "it cannot be deleted")
        self.classic.emptied.pop(group, None)
        self._membership(group).clear()
        self._forget_if_empty(group)
        self._commits.delete_group(group)
        self._supersede(group, self.pending.unstable(group))
        self._retention.reset(group)

    def group_names(self) -> list[str]:
        return sorted({*self._memberships, *self.classic.names, *self._commits.groups})

    def summaries(self, groups: Sequence[str] | None = None) -> list[Summary]:
        """Of all groups, or of those among `groups` that exist."""
        return [self._summary(g) for g in (self.group_names() if groups is None else groups) if self._exists(g)]

    def describe(self, group: str) -> GroupView:
        self._check_exists(group)
        summary, membership = self._summary(group), self._membership(group)
        classic_holders = self.classic.holders(group)
        partitions = []
        for name in summary.topics:
            shape = self._topics.get(name, TopicShape("", 0))
            for number in range(shape.partitions):
                key = Partition(shape.id, number)
                holder = membership.holders.get(key)
                member_id, position = (None, None) if holder is None else (holder.id, holder.positions.get(key))
                if self.classic.live(group):
                    member_id = classic_holders.get((name, number))
                committed = self._commits.offset(group, key)
                partitions.append(PartitionView(name, shape.id, number, member_id, position, committed))
        return GroupView(summary, tuple(self._members(group)), tuple(partitions))

    def _admit(self, group: str) -> None:
        """Before a member joins whose partitions are assigned here."""
        _check_protocol(group, self.classic.live(group), "Kafka's classic protocol")
        self._check_room(group)
        self._retention.reset(group)

    def _identify_kafka(
        self, caller: MemberIdentity, now: float, *, transactional: bool = False
    ) -> Callable[[Partition], None] | None:
        """Raises unless the caller may commit. Returns the check for each partition, if the broker assigns them."""
        group, membership = caller.group, self._membership(caller.group)
        if caller.generation >= 0 and not self._exists(group):
            raise Rejected(
                RejectionReason.NO_GROUP, f"group {group!r} has no generation {caller.generation}: join again"
            )
        if membership.live:
            owner = kafka_members.identify(membership, caller.member_id, caller.generation)
            return partial(kafka_members.check_commit, membership, *owner)
        if caller.generation >= 0 or self._live(group):
            self.classic.check_commit(caller, now, transactional=transactional)
        return None

    def _stage(self, transaction: Verification, group: str, commits: Mapping[Partition, Commit], wall_ms: int) -> None:
        if commits:
            self._check_room(group)
            self.pending.add(group, transaction, commits, wall_ms)

    def _supersede(self, group: str, partitions: Collection[Partition]) -> None:
        if group in self.pending.groups:
            self.pending.supersede(group, partitions)
            self._membership(group).grant()

    def _expire_commits(self, now: float) -> None:
        in_use = {*self._memberships, *self.classic.names, *self.pending.groups}
        memberless = [group for group in self._commits.groups if group not in in_use]
        for group in self._retention.count(memberless, now):
            self.delete(group)
            self._journal.ready.expired.append(group)

    def _members(self, group: str) -> list[MemberView]:
        return self.classic.members(group) or [
            MemberView(member.id, member.instance_id, member.client_name, member.topics, member.away, member.kafka)
            for _, member in sorted(self._membership(group).members.items())
        ]

    def _live(self, group: str) -> int:
        return self._membership(group).live + self.classic.live(group)

    def _summary(self, group: str) -> Summary:
        membership = self._membership(group)
        topics = {name for member in self._members(group) for name in member.topics}
        topics.update(self._names[key.topic_id] for key in (*self._commits.of(group), *membership.holders))
        state = self.classic.state(group) if self.classic.live(group) else membership.state
        return Summary(group, state, self._live(group), tuple(sorted(topics)))

    def _set_topics(self, topics: Mapping[str, TopicShape]) -> None:
        self._topics = topics
        self._names = {shape.id: name for name, shape in topics.items()}

    def _membership(self, group: str) -> Membership:
        return self._memberships.get(group) or Membership(group, self._journal, self._topics, self.pending.is_unstable)

    def _forget_if_empty(self, group: str) -> None:
        if group in self._memberships and not self._memberships[group].members:
            del self._memberships[group]

    def _exists(self, group: str) -> bool:
        return group in self._memberships or group in self.classic.names or group in self._commits.groups

    def _check_exists(self, group: str) -> None:
        limits.check_group_name(group)
        if not self._exists(group):
            raise Fault(
                Code.UNKNOWN_GROUP,
                f"group {group!r} does not exist: it has no members and no commits; see `skidway group list`",
            )

    def _check_empty(self, group: str, consequence: str) -> None:
        if live := self._live(group):
            raise Fault(
                Code.GROUP_NOT_EMPTY,
                f"group {group!r} has live members ({live}), so {consequence}: stop its consumers first; one that "
                "has crashed counts until its session timeout has passed",
            )

    def _check_room(self, group: str) -> None:
        if self._exists(group):
            return
        with_members = {*self._memberships, *self.classic.names}
        count = len(self._commits.groups) + sum(name not in self._commits.groups for name in with_members)
        if count >= limits.MAX_GROUPS_PER_SHARD:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"group {group!r} cannot be created: its partition of the commits topic holds {count:,} groups, "
                "which is the limit; remove unused ones with `skidway group delete`",
            )

    def _check_offset(self, offset: Offset) -> Partition:
        shape = self._topics.get(offset.topic)
        if shape is None:
            raise Fault(Code.UNKNOWN_TOPIC, f"topic {offset.topic[:255]!r} does not exist, so it takes no commits")
        if offset.topic_id and offset.topic_id != shape.id:
            raise Fault(
                Code.UNKNOWN_TOPIC,
                f"topic {offset.topic!r} was deleted and created again: old offsets mean nothing in the new one",
            )
        if not 0 <= offset.partition < shape.partitions:
            raise Fault(
                Code.UNKNOWN_PARTITION,
                f"topic {offset.topic!r} has no partition {offset.partition}: use 0 to {shape.partitions - 1}",
            )
        if offset.offset < 0:
            raise Fault(Code.INVALID_ARGUMENT, f"offset {offset.offset} is negative: commit the next offset to read")
        if (size := len(offset.metadata.encode())) > limits.MAX_METADATA_BYTES:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"a commit's metadata has {size:,} bytes: shorten it to {limits.MAX_METADATA_BYTES:,} or fewer",
            )
        return Partition(shape.id, offset.partition)


def _check_protocol(group: str, others: int, theirs: str) -> None:
    if others:
        raise Fault(
            Code.GROUP_PROTOCOL_MISMATCH,
            f"group {group!r} has live members ({others}) that speak {theirs}, and a group speaks one at a time: stop "
            "them first, and the new members resume from their commits; or use another group",
        )


def _check_holds(group: str, member: Member, epoch: int, partition: Partition, topic: str) -> None:
    holding = member.holdings.get(partition)
    # An older epoch is from an earlier time of owning it, and another member may have committed since.
    if holding is None or epoch < holding.granted_epoch:
        raise Fault(
            Code.FENCED_MEMBER,
            f"member {member.id!r} of group {group!r} does not own partition {partition.number} of {topic!r}, or has "
            "lost it since reading it: its owner reads on from the last commit",
        )
