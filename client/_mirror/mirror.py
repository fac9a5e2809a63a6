"""One run of a mirror: it follows the source's topics, and copies their records and commits until it is done.

It keeps nothing of its own. Where each copy ends, and in which of the source's leader epochs, is in the copy itself, so
a run can be killed at any moment and the next goes on from there.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeVar

from skidway.client._connection.native import monotonic
from skidway.client._errors import (
    InvalidArgumentError,
    SkidwayError,
    TopicExistsError,
    UnavailableError,
    UnknownTopicError,
)
from skidway.client._mirror.commits import CommitCopier
from skidway.client._mirror.copier import Copier, Copy
from skidway.client._mirror.source import Source, SourceTopic
from skidway.client._mirror.status import Status, TopicStatus, total
from skidway.client._mirror.writer import MirroredTopic, MirrorWriter
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code

_ROUND_SECONDS = 1.0
_IDLE_PER_BUSY = 5
"""A round of a large cluster takes long, and must leave most of the time to the records."""
_RETRY_SECONDS = 0.25
_FIRST_CONTACT_SECONDS = 2.0
_WATCH_SECONDS = 0.05
_NOTE_TROUBLE_SECONDS = 5.0
_AT_ONCE = 16

_Result = TypeVar("_Result")
_Settings = dict[str, str | None]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Patterns are those of a shell. Without any, all topics or groups are wanted."""

    topics: Sequence[str] = ()
    excluded: Sequence[str] = ()
    groups: Sequence[str] = ()
    replicas: int | None = None
    to_end: bool = False
    skip_deleted: bool = False
    timeout: float = 30.0

    def wants_topic(self, name: str) -> bool:
        return _matches(name, self.topics or ["*"]) and not _matches(name, self.excluded)

    def wants_group(self, name: str) -> bool:
        return _matches(name, self.groups or ["*"])


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(slots=True)
class _Followed:
    source: SourceTopic
    settings: _Settings
    copy: MirroredTopic
    is_at_source: bool = True


class Mirror:
    """`note` gets what the user should be told, on the I/O thread."""

    def __init__(self, source: Source, writer: MirrorWriter, plan: Plan, note: Callable[[str], None]) -> None:
        self.status = Status()
        self._source = source
        self._writer = writer
        self._plan = plan
        self._note = note
        self._copier = Copier(source, writer, plan.skip_deleted, note)
        self._commits = CommitCopier(source, writer, self._copier.copies, plan.wants_group, note)
        self._topics: dict[str, _Followed] = {}
        self._promoted: set[str] = set()
        self._copied: dict[str, TopicStatus] = {}
        self._failing: dict[object, tuple[float, str]] = {}
        self._noted_trouble = False

    async def run(self) -> None:
        """Returns once every topic has been promoted or, with `to_end`, copied. Raises SkidwayError."""
        try:
            await self._begin()
            async with asyncio.TaskGroup() as tasks:
                ends = await self._persist(partial(self._source.ends, self._sources())) if self._plan.to_end else None
                copying = tasks.create_task(self._copier.run(tasks))
                rounds = [tasks.create_task(self._repeat(work)) for work in (self._follow_topics, self._commits.copy)]
                await self._watch(ends)
                for task in rounds:
                    task.cancel()
                await asyncio.wait(rounds)
                if ends is not None and self._topics:
                    await self._persist(partial(self._commits.copy, settled=True))
                copying.cancel()
                raise _Finished
        except ExceptionGroup as group:
            if failures := [error for error in group.exceptions if not isinstance(error, _Finished)]:
                raise failures[0] from failures[0].__cause__
        finally:
            self._update_status()
            await self._source.close()
            await self._writer.close()

    async def _begin(self) -> None:
        plan, source = self._plan, self._source
        here = await self._writer.cluster.call(pb.MetadataRequest(), pb.MetadataResponse, plan.timeout)
        # A wrong address is likelier than an outage, so the first contact gets little time.
        listed = await self._persist(partial(source.topics, plan.wants_topic), _FIRST_CONTACT_SECONDS)
        if source.cluster_id == here.cluster_id:
            raise InvalidArgumentError(f"{source.name} is the cluster that it would be copied to. Check --bootstrap.")
        for pattern in plan.topics or ["*"]:
            if not any(fnmatchcase(topic.name, pattern) for topic in listed):
                missing = f"No topic that this user may see at {source.name} matches {pattern!r}"
                if plan.to_end and plan.topics:
                    raise UnknownTopicError(f"{missing}.")
                self._note(f"{missing}{'' if plan.to_end else ' yet'}.")
        await self._persist(partial(self._follow_topics, may_add=True))

    def _sources(self) -> list[SourceTopic]:
        return [followed.source for followed in self._topics.values()]

    # Trying again

    async def _persist(self, work: Callable[[], Awaitable[_Result]], seconds: float | None = None) -> _Result:
        began = monotonic()
        while True:
            try:
                return await work()
            except UnavailableError as error:
                if (waited := monotonic() - began) >= min(seconds or self._plan.timeout, self._plan.timeout):
                    raise UnavailableError(f"Gave up after {waited:.0f} s: {str(error).rstrip('.')}.") from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _repeat(self, work: Callable[[], Awaitable[None]]) -> None:
        pause = _ROUND_SECONDS
        while True:
            await asyncio.sleep(pause)
            began = monotonic()
            try:
                await work()
            except UnavailableError as error:
                self._failing[work] = (self._failing.get(work, (began,))[0], str(error).rstrip("."))
                pause = _RETRY_SECONDS
            else:
                self._failing.pop(work, None)
                pause = min(max(_ROUND_SECONDS, _IDLE_PER_BUSY * (monotonic() - began)), self._plan.timeout)

    # Topics

    async def _follow_topics(self, *, may_add: bool = False) -> None:
        """A run that is to end keeps to the topics and partitions that there were when it began."""
        listed = {t.name: t for t in await self._source.topics(self._plan.wants_topic) if t.name not in self._promoted}
        for name, followed in self._topics.items():
            self._check_same(followed, listed.get(name))
        if self._plan.to_end and not may_add:
            return
        settings = await self._source.settings(listed)
        names = sorted(settings.keys() & listed.keys())
        for first in range(0, len(names), _AT_ONCE):
            some = [self._follow(listed[name], settings[name]) for name in names[first : first + _AT_ONCE]]
            for outcome in await asyncio.gather(*some, return_exceptions=True):
                if outcome is not None:
                    raise outcome

    def _check_same(self, followed: _Followed, now: SourceTopic | None) -> None:
        name, where = followed.source.name, self._source.name
        if now is not None and now.id != followed.source.id:
            raise TopicExistsError(
                f"Topic {name!r} was deleted and made again at {where}, so its offsets now mean other records. "
                "Delete the copy here to copy the new topic, or promote the copy to keep it."
            )
        if now is None and self._plan.to_end:
            raise UnavailableError(f"topic {name!r} is no longer at {where}")
        if now is None and followed.is_at_source:
            followed.is_at_source = False
            self._stop_copying(followed)
            self._note(f"Topic {name} is no longer at {where}. Its copy stays as it is.")

    async def _follow(self, topic: SourceTopic, settings: _Settings) -> None:
        followed = self._topics.get(topic.name)
        ignored = set() if followed is None else set(followed.copy.ignored_config)
        try:
            if followed is None:
                source = pb.MirrorSource(
                    name=self._source.name[:500], cluster_id=self._source.cluster_id, topic_id=topic.id
                )
                copy = await self._writer.start(topic.name, source, topic.partitions, settings, self._plan.replicas)
                followed = self._topics[topic.name] = _Followed(topic, settings, copy)
            elif topic.partitions > len(followed.copy.partitions) or settings != followed.settings:
                await self._writer.alter(followed.copy, topic.partitions, settings)
        except SkidwayError as error:
            if error.code != Code.NOT_MIRRORED.name:
                raise
            return self._on_promoted(topic.name)
        if topic.name in self._promoted:
            return
        followed.source, followed.settings, followed.is_at_source = topic, settings, True
        for setting in sorted(followed.copy.ignored_config.keys() - ignored):
            self._note(f"Topic {topic.name} is copied without {setting}: {followed.copy.ignored_config[setting]}.")
        for partition in followed.copy.partitions:
            self._copier.copies.setdefault((topic.name, partition.index), Copy(topic, partition))

    def _on_promoted(self, name: str) -> None:
        if name not in self._promoted:
            self._promoted.add(name)
            self._note(f"Topic {name} has been promoted, and is no longer mirrored.")
        if (followed := self._topics.pop(name, None)) is not None:
            self._stop_copying(followed)
            self._writer.forget(followed.copy)

    def _stop_copying(self, followed: _Followed) -> None:
        self._update_status()
        for partition in followed.copy.partitions:
            self._copier.copies.pop((followed.source.name, partition.index), None)

    # Progress

    async def _watch(self, ends: dict[tuple[str, int], int] | None) -> None:
        moved_at, reached = monotonic(), -1
        while self._topics or not (self._promoted or self._plan.to_end):
            await asyncio.sleep(_WATCH_SECONDS + len(self._copier.copies) / 10_000)
            for name, followed in list(self._topics.items()):
                if (error := followed.copy.error) is not None:
                    if error.code != Code.NOT_MIRRORED.name:
                        raise error
                    self._on_promoted(name)
            seconds, cause = self._stall()
            if ends is not None:
                behind = [copy for key, copy in self._copier.copies.items() if not _has_reached(copy, ends[key])]
                if not behind:
                    return
                if (progress := sum(copy.writer.acknowledged for copy in behind)) != reached:
                    moved_at, reached = monotonic(), progress
                if not cause:
                    stuck = behind[0].writer
                    seconds = monotonic() - moved_at
                    cause = (
                        f"the source gives nothing of {stuck} from offset {stuck.next_offset}: is a transaction open?"
                    )
                if seconds > self._plan.timeout:
                    raise UnavailableError(f"Gave up after {self._plan.timeout:g} s: {cause.rstrip('.')}")
            self._report_trouble(seconds, cause)
            self._update_status()

    def _stall(self) -> tuple[float, str]:
        rounds = [(monotonic() - since, cause) for since, cause in self._failing.values()]
        return max([self._copier.stall(), self._writer.stall(), *rounds])

    def _report_trouble(self, seconds: float, cause: str) -> None:
        if seconds >= _NOTE_TROUBLE_SECONDS and not self._noted_trouble:
            self._noted_trouble = True
            self._note(f"Still trying, after {seconds:.0f} s: {cause}")
        elif seconds < _RETRY_SECONDS and self._noted_trouble:
            self._noted_trouble = False
            self._note("The copying goes on.")

    def _update_status(self) -> None:
        by_topic: dict[str, list[Copy]] = {}
        for (name, _), copy in self._copier.copies.items():
            by_topic.setdefault(name, []).append(copy)
        for name, copies in by_topic.items():
            records, size = sum(copy.records for copy in copies), sum(copy.size_bytes for copy in copies)
            self._copied[name] = TopicStatus(name, len(copies), records, size, total(copy.lag for copy in copies))
        commits = self._commits
        topics = [self._copied[name] for name in sorted(self._copied)]
        self.status = Status(topics, commits.groups, sorted(commits.left_out), self._stall()[0])


class _Finished(Exception):
    """Ends the tasks that would run for ever."""


def _has_reached(copy: Copy, end: int) -> bool:
    """A copy that ends there already must still have been checked, and have its start set."""
    writer = copy.writer
    return (
        copy.source_end is not None
        and writer.acknowledged >= end
        and (writer.next_offset > end or not writer.pending_bytes)
    )
