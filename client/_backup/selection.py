"""Decides what a restore brings back: which state of which topics, and which manifests hold their records.

Without a time, that is the last complete run. With one, the state is that of the last run before that time, and the
records may come from any run: a later one may be the first to have copied a topic again.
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
    newest: pb.BackupTopic
    """The same topic in the latest of the states that were read."""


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
    last = archive.manifest(number)
    is_earlier = until_ms is not None and until_ms < last.taken_ms
    manifests = [*_around(archive, last, until_ms or 0), last] if is_earlier else [last]
    states = [archive.state(manifest) for manifest in manifests if manifest.number]
    topics, newest = dict[str, pb.BackupTopic](), dict[str, pb.BackupTopic]()
    for topic in (topic for state in states for topic in state.topics):
        if (chosen := topics.setdefault(topic.name, topic)).topic_id == topic.topic_id:
            newest[topic.name] = topic
            chosen.partitions.extend([pb.BackupPartition()] * (len(topic.partitions) - len(chosen.partitions)))
    _check_names(archive, plan, names, topics)
    selected = [Selected(names.get(n, n), topics[n], newest[n]) for n in sorted(topics) if plan.wants_topic(n)]
    for topic in states[-1].topics:
        if plan.wants_topic(topic.name) and topic.topic_id != topics[topic.name].topic_id:
            note(f"Topic {topic.name} was made again after the last run before that time. The earlier one is restored.")
    if len({each.name for each in selected}) < len(selected):
        raise InvalidArgumentError("--rename would give two topics the same name.")
    return Selection(last, states[0], selected)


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
