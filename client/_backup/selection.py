"""Decides what a restore brings back: which state of which topics, and which manifests hold their records.

Without a time, that is the last complete run. With one, the state is that of the last run before that time, and the
records may also come from the run after it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from skidway.client._backup.archive import Archive
from skidway.client._errors import InvalidArgumentError, UnknownTopicError
from skidway.client._mirror.mirror import Plan
from skidway.v1 import backup_pb2 as pb


class Selected(NamedTuple):
    name: str
    """That it gets in the cluster."""
    topic: pb.BackupTopic


@dataclass(frozen=True)
class Selection:
    last: pb.BackupManifest
    state: pb.BackupState
    topics: list[Selected]


def select(
    archive: Archive, plan: Plan, names: Mapping[str, str], until_ms: int | None, note: Callable[[str], None]
) -> Selection:
    """`names` gives topics other names. It blocks."""
    count = archive.count_manifests(lambda damage: note(f"{damage} The newest manifest that is there is used."))
    if not count or not (number := archive.manifest(count).last_complete):
        raise InvalidArgumentError(f"{archive.place.name} holds no complete backup.")
    before = last = archive.manifest(number)
    if until_ms is not None and until_ms < last.taken_ms:
        before, last = _around(archive, last, until_ms)
    earlier = archive.state(before) if before.number else pb.BackupState()
    later = earlier if last.number == before.number else archive.state(last)
    topics = {topic.name: topic for topic in (*later.topics, *earlier.topics)}
    for topic in later.topics:
        if topic.topic_id == topics[topic.name].topic_id:
            added = len(topic.partitions) - len(topics[topic.name].partitions)
            topics[topic.name].partitions.extend([pb.BackupPartition()] * added)
    _check_names(archive, plan, names, topics)
    selected = [Selected(names.get(name, name), topics[name]) for name in sorted(topics) if plan.wants_topic(name)]
    if len({each.name for each in selected}) < len(selected):
        raise InvalidArgumentError("--rename would give two topics the same name.")
    return Selection(last, earlier if before.number else later, selected)


def _around(archive: Archive, newest: pb.BackupManifest, time_ms: int) -> tuple[pb.BackupManifest, pb.BackupManifest]:
    """The complete runs on either side of the time. The first is empty if there is none."""
    numbers = range(1, newest.number)
    count = bisect_right(numbers, time_ms, key=lambda number: archive.manifest(number).taken_ms)
    complete = archive.manifest(count).last_complete if count else 0
    after = next(each for each in map(archive.manifest, range(count + 1, newest.number + 1)) if _ends_run(each))
    return archive.manifest(complete) if complete else pb.BackupManifest(), after


def _ends_run(manifest: pb.BackupManifest) -> bool:
    return manifest.last_complete == manifest.number


def _check_names(archive: Archive, plan: Plan, names: Mapping[str, str], topics: Mapping[str, object]) -> None:
    for pattern in plan.topics:
        if not any(fnmatchcase(name, pattern) for name in topics):
            some = ", ".join(sorted(topics)[:10]) + (", ..." if len(topics) > 10 else "")
            raise UnknownTopicError(f"No topic in {archive.place.name} matches {pattern!r}. It has: {some or 'none'}.")
    for name in names:
        if name not in topics or not plan.wants_topic(name):
            raise InvalidArgumentError(f"--rename names {name!r}, which is not among the topics to restore.")
