"""The limits on queues and their settings, and the checks that refuse a request before it changes anything."""

from __future__ import annotations

import re
from collections.abc import Sequence

from skidway.coordinator.metadata.topic_config import check_topic_name
from skidway.coordinator.queues.bitmaps import MAX_PAGE_OFFSETS
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_QUEUES_PER_SHARD = 500
MAX_TOPICS = 100
MAX_QUEUE_PARTITIONS = 2000
"""Of one queue, when it is created or gains a topic."""
MAX_WAITING_WORKERS = 10_000
MAX_ID_BYTES = 64
MAX_VERDICTS = 10_000
MAX_VERDICT_OFFSETS = MAX_PAGE_OFFSETS
MAX_SETTLED = 100_000
MAX_EXPORTED_RUNS = 10_000
MAX_REPLY_RECORDS = 10_000
MAX_REPLY_BYTES = 1024 * 1024

_HOUR_MS = 3_600_000
_DAY_MS = 24 * _HOUR_MS
_MAX_DELAY_MS = 366 * _DAY_MS
_MAX_OFFSET = 2**62
_NAME = re.compile(r"[a-zA-Z0-9._-]{1,244}")  # With ".dead", it is still a topic's name.
_RANGES = {
    "attempts": (1, 1000),
    "lease_ms": (100, _DAY_MS),
    "backoff_ms": (0, _DAY_MS),
    "max_backoff_ms": (0, _DAY_MS),
    "max_lease_ms": (100, 7 * _DAY_MS),
}
_CEILINGS = {"backoff_ms": "max_backoff_ms", "lease_ms": "max_lease_ms"}


def check_queue_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise _invalid(f"{name[:300]!r} cannot name a queue: use 1 to 244 of the characters a-z A-Z 0-9 . _ -")


def check_id(what: str, text: str) -> None:
    if len(text.encode()) > MAX_ID_BYTES or not text.isprintable():
        raise _invalid(f"the {what} is {text[:100]!r}: use up to {MAX_ID_BYTES} bytes of printable text")


def new_settings(name: str, asked: pb.QueueSettings) -> pb.QueueSettings:
    """With the defaults filled in."""
    check_queue_name(name)
    check_topic_count(len(asked.topics))
    defaults = pb.QueueSettings(
        topics=sorted(set(asked.topics)),
        key_order=asked.key_order,
        attempts=5,
        lease_ms=30_000,
        backoff_ms=1000,
        max_backoff_ms=300_000,
        max_lease_ms=12 * _HOUR_MS,
        dead_letters=asked.dead_letters or f"{name}.dead",
    )
    return _overlaid(defaults, asked)


def altered_settings(settings: pb.QueueSettings, request: pb.AlterQueueRequest) -> pb.QueueSettings:
    asked = request.settings
    if asked.topics:
        raise _invalid("a queue's topics are changed with add_topics and remove_topics: leave `topics` empty")
    for field in ("key_order", "dead_letters"):
        if asked.HasField(field) and getattr(asked, field) != getattr(settings, field):
            raise _invalid(f"{field} is fixed when a queue is created: create another queue")
    check_topic_count(max(1, len(request.add_topics), len(request.remove_topics)))
    altered = pb.QueueSettings()
    altered.CopyFrom(settings)
    altered.topics[:] = sorted({*settings.topics, *request.add_topics}.difference(request.remove_topics))
    check_topic_count(len(altered.topics))
    return _overlaid(altered, asked)


def _overlaid(settings: pb.QueueSettings, asked: pb.QueueSettings) -> pb.QueueSettings:
    given = {field.name for field, _ in asked.ListFields()}
    for field, (low, high) in _RANGES.items():
        if field in given:
            if not low <= (value := getattr(asked, field)) <= high:
                raise _invalid(f"{field} is {value}: use {low} to {high:,}")
            setattr(settings, field, value)
    for field, ceiling in _CEILINGS.items():
        if (value := getattr(settings, field)) > getattr(settings, ceiling):
            if ceiling in given:
                raise _invalid(f"{ceiling} is {getattr(settings, ceiling)}: it cannot be less than {field}, {value}")
            setattr(settings, ceiling, value)
    for topic in (*settings.topics, settings.dead_letters):
        check_topic_name(topic)
    if settings.dead_letters in settings.topics:
        raise _invalid(f"a queue cannot read its own dead-letter topic, {settings.dead_letters!r}: choose another")
    return settings


def check_topic_count(count: int) -> None:
    if not count:
        raise _invalid("the queue would have no topics: name at least one")
    if count > MAX_TOPICS:
        raise Fault(Code.LIMIT_EXCEEDED, f"a queue may read {MAX_TOPICS} topics, not {count}: use several queues")


def check_worker(worker: pb.Worker) -> None:
    check_queue_name(worker.queue)
    check_id("worker id", worker.id)
    if len(worker.only) > MAX_QUEUE_PARTITIONS:
        raise Fault(Code.LIMIT_EXCEEDED, f"`only` has {len(worker.only)} entries: give at most {MAX_QUEUE_PARTITIONS}")


def check_verdicts(verdicts: Sequence[pb.Verdict], extend: Sequence[int], worker_id: str) -> None:
    if len(verdicts) > MAX_VERDICTS or max(len(extend), sum(len(v.offsets) for v in verdicts)) > MAX_SETTLED:
        raise Fault(
            Code.LIMIT_EXCEEDED,
            f"a request may hold {MAX_VERDICTS:,} verdicts on {MAX_SETTLED:,} offsets, and extend {MAX_SETTLED:,} "
            "leases: send several",
        )
    for number, verdict in enumerate(verdicts):
        if not pb.OUTCOME_ACKNOWLEDGE <= verdict.outcome <= pb.OUTCOME_EXTEND:
            raise _invalid(f"verdict {number} has no outcome: use one such as OUTCOME_ACKNOWLEDGE")
        if not 0 < len(verdict.offsets) <= MAX_VERDICT_OFFSETS:
            raise _invalid(f"verdict {number} names {len(verdict.offsets)} offsets: name 1 to {MAX_VERDICT_OFFSETS:,}")
        if not verdict.topic:
            raise _invalid(f"verdict {number} names no topic: give the topic and the partition of its lease")
        if not (verdict.lease_id or worker_id):
            raise _invalid(f"verdict {number} has no lease_id: give that of its lease, or the worker's id")
        if not 0 <= verdict.delay_ms <= _MAX_DELAY_MS:
            raise _invalid(f"verdict {number} has a delay of {verdict.delay_ms} ms: use 0 to a year")


def check_progress(progress: pb.QueueProgress) -> None:
    parts = progress.partitions
    if len(parts) > 2 * MAX_QUEUE_PARTITIONS or sum(len(part.unfinished) for part in parts) > MAX_EXPORTED_RUNS:
        raise Fault(Code.LIMIT_EXCEEDED, "the progress is larger than any that ExportQueue gives: pass that unchanged")
    numbers = [progress.dead, progress.removed]
    for part in parts:
        numbers += (part.partition, part.cursor, part.redrive_end)
        for run in part.unfinished:
            numbers += (run.first_offset, run.attempts, MAX_PAGE_OFFSETS // 8 - len(run.bitmap))
    if min(numbers) < 0 or max(numbers) > _MAX_OFFSET or len({(p.topic, p.partition) for p in parts}) < len(parts):
        raise _invalid("the progress is not one that ExportQueue gives: pass that unchanged")


def _invalid(message: str) -> Fault:
    return Fault(Code.INVALID_ARGUMENT, message)
