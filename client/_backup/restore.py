"""Brings a backup into a cluster.

The topics are made as mirrored ones, which take no other writes, and are promoted last. So a topic that takes writes is
whole, and a restore that was interrupted goes on where its topics end.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from google.protobuf.message import Message

from skidway.client._backup.archive import Archive
from skidway.client._backup.replay import PartitionReplay, Replay
from skidway.client._backup.selection import Selected, Selection, select
from skidway.client._connection.link import Reply
from skidway.client._connection.native import monotonic
from skidway.client._errors import (
    GroupInUseError,
    InvalidArgumentError,
    QueueExistsError,
    TopicExistsError,
    UnknownTopicError,
    UserExistsError,
    from_fault,
)
from skidway.client._mirror.mirror import Plan
from skidway.client._mirror.skidway_source import ask_each
from skidway.client._mirror.writer import Commit, MirroredTopic, MirrorWriter
from skidway.v1 import access_pb2, admin_pb2, broker_pb2, mirror_pb2, queue_pb2
from skidway.v1 import backup_pb2 as pb
from skidway.wire.errors import Fault

_NO_RETENTION = {"retention.ms": "-1", "retention.bytes": "-1"}
_LEAST_RETENTION_MS = 600_000


class Wishes(NamedTuple):
    names: Mapping[str, str]
    until_ms: int | None
    all_records: bool
    users: bool


@dataclass(slots=True)
class Outcome:
    taken_ms: int = 0
    topics: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    queues: list[str] = field(default_factory=list)
    users: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


class _Restoring(NamedTuple):
    kept: pb.BackupTopic
    newest: pb.BackupTopic
    topic: MirroredTopic
    config: dict[str, str]
    partitions: list[PartitionReplay]


class Restore:
    """`note` gets what the user should be told, on any thread."""

    def __init__(
        self, archive: Archive, writer: MirrorWriter, plan: Plan, wishes: Wishes, note: Callable[[str], None]
    ) -> None:
        self.replay = Replay(archive, writer, wishes.until_ms)
        self._archive = archive
        self._writer = writer
        self._plan = plan
        self._wishes = wishes
        self._note = note
        self._outcome = Outcome()
        self._began = monotonic()

    async def run(self) -> Outcome:
        """Raises SkidwayError."""
        wishes, outcome = self._wishes, self._outcome
        try:
            selection = await asyncio.to_thread(
                select, self._archive, self._plan, wishes.names, wishes.until_ms, self._note
            )
            if wishes.users and not selection.state.has_users:
                raise InvalidArgumentError("The backup holds no users, since it was made without --users.")
            topics = await self._start_topics(selection)
            await self.replay.run(selection.last, {each.kept.topic_id: each.partitions for each in topics.values()})
            for restoring in topics.values():
                self._name_what_lacks(restoring)
            await self._restore_commits(topics)
            await self._restore_queues(selection.state, {each.kept.topic_id: each.topic for each in topics.values()})
            for user in selection.state.users if wishes.users else ():
                await self._restore_user(user)
            await ask_each(topics, lambda name: self._promote(topics[name]))
        finally:
            await self._writer.close()
        outcome.taken_ms, outcome.topics = selection.last.taken_ms, sorted(topics)
        return outcome

    async def _call(self, request: Message, reply: type[Reply], *, writes: bool = True) -> Reply:
        return await self._writer.cluster.call(request, reply, self._plan.timeout, writes=writes)

    # Topics

    async def _start_topics(self, selection: Selection) -> dict[str, _Restoring]:
        """Nothing is made unless every name is free, or was taken by an unfinished try of this same restore."""
        wanted = {each.name: each for each in selection.topics}
        sources = {name: self._source(selection, each) for name, each in wanted.items()}
        found = {name: topic for name, topic in (await ask_each(wanted, self._find)).items() if topic is not None}
        ours = {name for name, topic in found.items() if _is_same(topic.mirror_source, sources[name])}
        finished = {name for name in ours if found[name].promoted}
        for name in sorted(found.keys() - ours):
            other = found[name].mirror_source
            if other.cluster_id == sources[name].cluster_id and not found[name].promoted:
                raise TopicExistsError(
                    f"Topic {name!r} is left from an unfinished restore with other options. Delete it, or go on with "
                    f"its options: {other.topic_id.partition(' ')[2] or 'no --until, no --all-records'}."
                )
        if taken := sorted(found.keys() - ours if ours - finished else found):
            more = f", with {len(taken) - 1} more of the backup's" if len(taken) > 1 else ""
            raise TopicExistsError(
                f"Topic {taken[0]!r} exists in the cluster{more}. Nothing was restored, since a restore never "
                "overwrites a topic: delete it, or use --rename or --exclude."
            )
        cluster = await self._call(broker_pb2.MetadataRequest(), broker_pb2.MetadataResponse, writes=False)
        names = sorted(wanted.keys() - finished)
        return await ask_each(names, lambda name: self._start(wanted[name], sources[name], len(cluster.brokers)))

    def _source(self, selection: Selection, selected: Selected) -> broker_pb2.MirrorSource:
        until_ms, all_records = self._wishes.until_ms, self._wishes.all_records
        options = ("" if until_ms is None else f" --until @{until_ms}") + " --all-records" * all_records
        return broker_pb2.MirrorSource(
            name=f"the backup in {self._archive.place.name}"[:500],
            cluster_id=f"backup {selection.last.backup_id}",
            topic_id=selected.topic.topic_id + options,
        )

    async def _find(self, name: str) -> broker_pb2.TopicMetadata | None:
        try:
            request = admin_pb2.DescribeTopicRequest(name=name)
            return (await self._call(request, admin_pb2.DescribeTopicResponse, writes=False)).topic
        except UnknownTopicError:
            return None

    async def _start(self, selected: Selected, source: broker_pb2.MirrorSource, brokers: int) -> _Restoring:
        name, kept, newest = selected
        replicas, config = self._plan.replicas or min(kept.replicas, brokers), dict(kept.config)
        if replicas < kept.replicas and not self._plan.replicas:
            self._note(f"Topic {name} had {kept.replicas} replicas, and gets {replicas}: one on each broker.")
        if int(config.get("min.insync.replicas", 0)) > replicas:
            del config["min.insync.replicas"]
            self._note(f"Topic {name} is restored without its min.insync.replicas, which needs more replicas.")
        topic = await self._writer.start(name, source, len(kept.partitions), config | _NO_RETENTION, replicas)
        for setting, reason in sorted(topic.ignored_config.items()):
            self._note(f"Topic {name} is restored without {setting}: {reason}.")
        partitions = [
            PartitionReplay(writer, None if self._wishes.all_records else each.start_offset, each.next_offset)
            for writer, each in zip(topic.partitions, kept.partitions, strict=True)
        ]
        return _Restoring(kept, newest, topic, config, partitions)

    def _name_what_lacks(self, restoring: _Restoring) -> None:
        kept, newest, topic, _, partitions = restoring
        if kept.last_taken_ms and self._wishes.until_ms is None:
            moment = datetime.fromtimestamp(kept.last_taken_ms // 1000, UTC).astimezone().isoformat(" ")
            self._note(f"Topic {kept.name} was last backed up at {moment}.")
        for index, (replayed, stored) in enumerate(zip(partitions, newest.partitions, strict=True)):
            where, end = f"partition {index} of {topic.name}", replayed.writer.next_offset
            for missed in stored.missed:
                if (replayed.start_offset or 0) < missed.next_offset and missed.first_offset <= end:
                    what = f"the range from offset {missed.first_offset} to {missed.next_offset - 1} of {where}"
                    self._leave_out(what, "records there were deleted before they were backed up")
            if stored.next_offset < stored.end_offset and not replayed.is_cut:
                self._leave_out(f"the end of {where}", f"the backup stopped {stored.end_offset - end} offsets short")
            if replayed.is_cut and end < (reached := kept.partitions[index].end_offset):
                self._note(
                    f"The record at offset {end} of {where} is later than --until, so it ends there, not at {reached}."
                )

    async def _promote(self, restoring: _Restoring) -> None:
        """Retention comes back, but not so tight that it would take what has just been restored."""
        topic, config = restoring.topic, {name: restoring.config.get(name) for name in _NO_RETENTION}
        least = {
            "retention.ms": round((monotonic() - self._began) * 1000) + _LEAST_RETENTION_MS,
            "retention.bytes": max(partition.size_bytes for partition in restoring.partitions),
        }
        for setting, value in list(config.items()):
            if value is not None and 0 <= int(value) < least[setting]:
                config[setting] = str(least[setting])
                self._note(
                    f"Topic {topic.name} has {setting}={config[setting]}, so that its records stay. To go back: "
                    f"skidway topic alter {topic.name} --config {setting}={value}"
                )
        await self._writer.alter(topic, len(topic.partitions), config)
        await self._call(mirror_pb2.PromoteTopicRequest(name=topic.name), mirror_pb2.PromoteTopicResponse)

    # The rest

    async def _restore_commits(self, topics: Mapping[str, _Restoring]) -> None:
        groups: dict[str, list[Commit]] = {}
        for kept, _, topic, _, _ in topics.values():
            for index, partition in enumerate(kept.partitions):
                for each in partition.commits:
                    groups.setdefault(each.group, []).append(Commit(topic, index, each.offset, each.metadata))

        async def store(group: str) -> None:
            try:
                results = await self._writer.commit(group, groups[group])
            except GroupInUseError:
                return self._leave_out(f"group {group}", "it has members")
            for fault in (result for result in results if isinstance(result, Fault)):
                raise from_fault(fault, f"Cannot store the commits of group {group!r}: {fault}. Run this again.")
            self._outcome.groups.append(group)

        await ask_each(sorted(groups), store)
        self._outcome.groups.sort()

    async def _restore_queues(self, state: pb.BackupState, topics: Mapping[str, MirroredTopic]) -> None:
        for queue in state.queues:
            names = {name: topics[each].name for name, each in queue.topic_ids.items() if each in topics}
            if lacking := sorted(queue.topic_ids.keys() - names.keys()):
                if names:
                    self._leave_out(f"queue {queue.name}", f"its topic {lacking[0]} is not restored")
                continue
            exported = queue.exported
            request = queue_pb2.CreateQueueRequest(
                name=queue.name,
                settings=exported.settings,
                paused=exported.paused,
                progress=exported.progress,
                request_id=topics[queue.topic_ids[exported.settings.dead_letters]].id,  # The same in a later try.
            )
            request.settings.topics[:] = [names[name] for name in exported.settings.topics]
            request.settings.dead_letters = names[exported.settings.dead_letters]
            for part in request.progress.partitions:
                part.topic = names[part.topic]
            try:
                await self._call(request, queue_pb2.CreateQueueResponse)
            except QueueExistsError:
                self._leave_out(f"queue {queue.name}", "the cluster has one of that name")
            else:
                self._outcome.queues.append(queue.name)

    async def _restore_user(self, user: access_pb2.ExportedUser) -> None:
        try:
            request = access_pb2.ImportUserRequest(user=user, request_id=uuid.uuid4().hex)
            await self._call(request, access_pb2.ImportUserResponse)
        except UserExistsError:
            self._leave_out(f"user {user.name}", "the cluster has one of that name")
        else:
            self._outcome.users.append(user.name)

    def _leave_out(self, what: str, reason: str) -> None:
        self._outcome.left_out.append(what)
        self._note(f"{what[0].upper()}{what[1:]} is left out: {reason}.")


def _is_same(one: broker_pb2.MirrorSource, other: broker_pb2.MirrorSource) -> bool:
    return (one.cluster_id, one.topic_id) == (other.cluster_id, other.topic_id)
