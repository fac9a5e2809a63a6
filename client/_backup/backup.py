"""A run of a backup: it adds to the archive what the cluster has gained since the last.

Each run begins from what the archive holds, so nothing of a failed one is relied on.
"""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from skidway.client._backup.archive import Archive
from skidway.client._backup.objects import ObjectWriter
from skidway.client._backup.snapshot import take_snapshot
from skidway.client._connection.backoff import RETRY_PAUSE
from skidway.client._connection.native import monotonic
from skidway.client._errors import (
    InvalidArgumentError,
    LogTruncatedError,
    UnavailableError,
    UnknownTopicError,
    from_fault,
)
from skidway.client._mirror.mirror import Plan
from skidway.client._mirror.skidway_source import SkidwaySource
from skidway.client._mirror.source import Fetched, Position, SourceTopic
from skidway.v1 import backup_pb2 as pb
from skidway.wire.errors import Code, Fault

MANIFEST_BYTES = 1024 * 1024 * 1024
"""Of records. It bounds what an interruption wastes, and the index that is held in memory."""

_TRIES = 5
_MISSED_RANGES = 100
_WAIT_SECONDS = 0.05


@dataclass(slots=True)
class Progress:
    topics: int = 0
    groups: int = 0
    queues: int = 0
    users: int = 0
    records: int = 0
    size_bytes: int = 0
    share_done: float = 0.0


@dataclass(eq=False, slots=True)
class _Behind:
    topic: SourceTopic
    index: int
    kept: pb.BackupPartition
    is_first_run: bool
    trouble: str = ""

    def __str__(self) -> str:
        return f"partition {self.index} of {self.topic.name!r}"

    @property
    def position(self) -> Position:
        last_epoch = self.kept.last_epoch if self.kept.HasField("last_epoch") else None
        return Position(self.topic, self.index, self.kept.next_offset, last_epoch)


class Backup:
    """`note` gets what the user should be told, on the I/O thread."""

    def __init__(
        self, source: SkidwaySource, archive: Archive, plan: Plan, note: Callable[[str], None], *, users: bool
    ) -> None:
        self.progress = Progress()
        self._source = source
        self._archive = archive
        self._plan = plan
        self._note = note
        self._users = users
        self._manifest = pb.BackupManifest()
        self._objects = ObjectWriter(archive.place, self._manifest)

    async def run(self) -> Progress:
        """Raises SkidwayError."""
        for _ in range(_TRIES - 1):
            try:
                return await self._run()
            except _TopicsChanged:
                await asyncio.sleep(RETRY_PAUSE)
        return await self._run()

    async def _run(self) -> Progress:
        self.progress, taken_ms = Progress(), time.time_ns() // 1_000_000
        topics = await self._source.topics(self._plan.wants_topic)
        for pattern in self._plan.topics:
            if not any(fnmatchcase(topic.name, pattern) for topic in topics):
                missing = f"No topic that this user may see matches {pattern!r}."
                if self._plan.to_end:
                    raise UnknownTopicError(missing)
                self._note(missing)
        last, earlier = await asyncio.to_thread(self._open)
        self._begin_after(last, max(taken_ms, last.taken_ms))
        try:
            state = await take_snapshot(self._source, topics, earlier, last.taken_ms, self._note, users=self._users)
            self._count(state, {topic.name for topic in topics})
            kept = {topic.name: topic.partitions for topic in state.topics}
            every = (
                _Behind(t, index, kept[t.name][index], not last.number) for t in topics for index in range(t.partitions)
            )
            await self._copy([each for each in every if each.kept.next_offset != each.kept.end_offset], state)
            if state != earlier or not 0 < last.number == last.last_complete:
                self._manifest.last_complete = self._manifest.number
                await self._end_manifest(state)
        except UnknownTopicError as error:
            raise _TopicsChanged(str(error)) from None
        finally:
            await self._objects.abandon()
        return self.progress

    def _open(self) -> tuple[pb.BackupManifest, pb.BackupState]:
        archive, cluster_id, damage = self._archive, self._source.cluster_id, list[Exception]()
        if not (count := archive.count_manifests(damage.append)):
            archive.begin()
            return pb.BackupManifest(backup_id=uuid.uuid4().hex, cluster_id=cluster_id), pb.BackupState()
        last = archive.manifest(count)
        if last.cluster_id != cluster_id:
            raise InvalidArgumentError(
                f"{archive.place.name} holds the backup of another cluster, {last.cluster_id}. Choose a new place."
            )
        if damage:
            archive.set_head(count)
            self._note(f"{damage[0]} It has been written again.")
        return last, archive.state(last)

    def _begin_after(self, last: pb.BackupManifest, taken_ms: int) -> None:
        self._manifest = pb.BackupManifest(
            number=last.number + 1,
            backup_id=last.backup_id,
            cluster_id=last.cluster_id,
            taken_ms=taken_ms,
            last_complete=last.last_complete,
        )
        self._objects = ObjectWriter(self._archive.place, self._manifest)

    async def _end_manifest(self, state: pb.BackupState) -> None:
        await self._objects.flush()
        await asyncio.to_thread(self._archive.add, self._manifest, state)
        self._begin_after(self._manifest, self._manifest.taken_ms)

    def _count(self, state: pb.BackupState, names: set[str]) -> None:
        partitions = (partition for topic in state.topics if topic.name in names for partition in topic.partitions)
        groups = {commit.group for partition in partitions for commit in partition.commits}
        queues = [queue for queue in state.queues if names.issuperset(queue.topic_ids)]
        self.progress = Progress(len(names), len(groups), len(queues), len(state.users) if self._users else 0)

    async def _copy(self, behind: list[_Behind], state: pb.BackupState) -> None:
        def left() -> int:
            return sum(
                max(0, each.kept.end_offset - max(each.kept.next_offset, each.kept.start_offset)) for each in behind
            )

        total, moved_at = max(1, left()), monotonic()
        while behind:
            by_leader: dict[int | None, list[_Behind]] = {}
            for each in behind:
                by_leader.setdefault(self._source.leader(each.topic.name, each.index), []).append(each)
            moved, stood = list[_Behind](), list[_Behind]()
            replies = await asyncio.gather(*(self._fetch(*part) for part in by_leader.items()), return_exceptions=True)
            for some, reply in zip(by_leader.values(), replies, strict=True):
                if isinstance(reply, BaseException):
                    raise reply
                for each, fetched in zip(some, reply, strict=True):
                    (moved if await self._take(each, fetched) else stood).append(each)
            # A reply has no room for every partition, so those that got nothing come first in the next.
            behind = [each for each in stood + moved if each.trouble or each.kept.next_offset < each.kept.end_offset]
            self.progress.share_done = 1 - left() / total
            if self._objects.size_bytes >= MANIFEST_BYTES:
                await self._end_manifest(state)
            if moved:
                moved_at = monotonic()
            elif monotonic() - moved_at > self._plan.timeout:
                return self._give_up(behind)
            elif behind:
                await self._require_topics(behind)

    async def _fetch(self, leader: int | None, some: list[_Behind]) -> list[Fetched]:
        try:
            if leader is None:
                raise UnavailableError("it has no leader")
            return await self._source.fetch(leader, [each.position for each in some], _WAIT_SECONDS)
        except UnavailableError as error:
            return [Fetched(0, fault=Fault(Code.UNAVAILABLE, str(error)))] * len(some)

    async def _take(self, behind: _Behind, fetched: Fetched) -> bool:
        """Returns whether the partition has moved on."""
        kept, offset, behind.trouble = behind.kept, behind.kept.next_offset, ""
        if fetched.fault is not None:
            return self._on_fault(behind, fetched, fetched.fault)
        if fetched.records:
            extent = pb.BackupExtent(
                topic_id=behind.topic.id, partition=behind.index, first_offset=offset, next_offset=fetched.next_offset
            )
            await self._objects.add(extent, fetched.pieces)
            self.progress.records += extent.records
            self.progress.size_bytes += extent.size
        kept.next_offset = fetched.next_offset
        if fetched.last_epoch is not None:
            kept.last_epoch = fetched.last_epoch
        return kept.next_offset > offset

    def _on_fault(self, behind: _Behind, fetched: Fetched, fault: Fault) -> bool:
        kept, offset, is_outside = behind.kept, behind.kept.next_offset, fault.code is Code.OFFSET_OUT_OF_RANGE
        if is_outside and offset < fetched.start_offset:
            if offset or not behind.is_first_run:
                kept.missed.add(first_offset=offset, next_offset=fetched.start_offset)
                if len(kept.missed) > _MISSED_RANGES:
                    oldest = kept.missed.pop(0)
                    kept.missed[0].first_offset = oldest.first_offset
                last = fetched.start_offset - 1
                self._note(f"Offsets {offset} to {last} of {behind} were deleted before they were backed up.")
            kept.start_offset = kept.next_offset = fetched.start_offset
            kept.ClearField("last_epoch")
            return True
        if fault.code is Code.LOG_TRUNCATED or (is_outside and offset > fetched.end_offset):
            raise LogTruncatedError(
                f"The cluster no longer has all of {behind} that was backed up, up to offset {offset}, as after a "
                "forced election. Keep this backup, and start another in a new place.",
                code=Code.LOG_TRUNCATED.name,
            )
        if not (is_outside or fault.code.retriable):
            raise from_fault(fault, f"Cannot read {behind} at offset {offset}: {fault}.")
        behind.trouble = fault.message
        return False

    async def _require_topics(self, behind: list[_Behind]) -> None:
        await asyncio.sleep(4 * RETRY_PAUSE)
        ids = {topic.id for topic in await self._source.topics(self._plan.wants_topic)}
        if gone := [each.topic.name for each in behind if each.topic.id not in ids]:
            raise UnknownTopicError(f"Topic {gone[0]!r} was deleted during the backup.")

    def _give_up(self, behind: list[_Behind]) -> None:
        """A transaction may hang for days, and must not keep all else from being backed up."""
        if failing := [each for each in behind if each.trouble]:
            cause = f"cannot read {failing[0]} ({failing[0].trouble})"
            raise UnavailableError(f"Gave up after {self._plan.timeout:g} s: {cause}. The last backup is whole.")
        for each in behind:
            self._note(f"An open transaction holds back {each}, which is backed up to offset {each.kept.next_offset}.")


class _TopicsChanged(UnavailableError):
    """The run must begin again, with the topics that there are now."""
