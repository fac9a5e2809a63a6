"""The names of things in the data directory.

A log's directory names its topic, topic id and partition, so that no file must be written to create a log. It also
has a generation, so that a partition can be created again while its deleted namesake is still being removed.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from skidway.broker.storage.disk import Disk
from skidway.broker.storage.files import list_if_present

LOGS = "logs"
CHECKPOINT = "checkpoint"
PROBE = "probe.tmp"
STATE = "state"
DELETED = ".deleted"

SEGMENT_NAME = re.compile(r"([0-9]{20})\.log")
START_MARK_NAME = re.compile(r"([0-9]{20})\.([0-9]+)\.start")  # The log's start offset, and its count of cuts.
# Every other file that storage may leave in a log's directory. Anything else there is not ours to remove.
AUXILIARY_NAME = re.compile(r"[0-9]{20}\.(idx|aborts|[0-9]+\.swap(\.idx|\.aborts)?)|[0-9]+\.trash|state\.(tmp|next)")

_DIRECTORY = re.compile(r"logs/(?!\.\.?/)([a-zA-Z0-9._-]{1,249})/([0-9a-f]{32})-(0|[1-9][0-9]*)-(0|[1-9][0-9]*)")


class LogName(NamedTuple):
    topic: str
    topic_id: str
    partition: int
    generation: int

    @property
    def key(self) -> tuple[str, int]:
        return self.topic_id, self.partition

    @property
    def directory(self) -> str:
        return f"{LOGS}/{self.topic}/{self.topic_id}-{self.partition}-{self.generation}"

    def __str__(self) -> str:
        return f"partition {self.partition} of topic {self.topic!r}"


def parse_directory(path: str) -> LogName | None:
    match = _DIRECTORY.fullmatch(path)
    return LogName(match[1], match[2], int(match[3]), int(match[4])) if match else None


def find_logs(disk: Disk) -> tuple[list[LogName], list[LogName]]:
    """The logs that have a directory, and those whose directory is marked as deleted."""
    present: list[LogName] = []
    deleted: list[LogName] = []
    for topic in list_if_present(disk, LOGS):
        for entry in list_if_present(disk, f"{LOGS}/{topic}"):
            if name := parse_directory(f"{LOGS}/{topic}/{entry.removesuffix(DELETED)}"):
                (deleted if entry.endswith(DELETED) else present).append(name)
    return present, deleted
