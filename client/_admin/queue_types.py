"""What Admin says of a work queue, and how each is made from the broker's reply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from skidway.client._admin.descriptions import optional
from skidway.v1 import queue_pb2 as pb

RecordState = Literal["ready", "leased", "delayed", "backing_off", "dying", "unknown"]

_STATES: dict[int, RecordState] = {
    pb.RECORD_STATE_READY: "ready",
    pb.RECORD_STATE_LEASED: "leased",
    pb.RECORD_STATE_DELAYED: "delayed",
    pb.RECORD_STATE_BACKING_OFF: "backing_off",
    pb.RECORD_STATE_DYING: "dying",
}


@dataclass(frozen=True, slots=True)
class QueueSummary:
    """A queue's settings, in seconds, and its counts of records.

    `waiting` records are delayed or backing off. `dead` counts since the last redrive, and `removed` those that
    retention deleted unfinished. Of the `ready`, those that are `blocked` are behind an earlier record of their key.
    `error` says why the counts may be too low, or why dead letters cannot be written.
    """

    name: str
    topics: list[str]
    key_order: bool
    attempts: int
    lease: float
    backoff: float
    max_backoff: float
    max_lease: float
    dead_letters: str
    paused: bool
    dispatcher: int
    workers: int
    ready: int
    leased: int
    waiting: int
    dead: int
    blocked: int
    delayed: int
    removed: int
    oldest_age_seconds: float | None
    error: str | None


@dataclass(frozen=True, slots=True)
class UnfinishedRecord:
    """What one record waits for. `until_ms` is when its lease or its wait ends, and `error` how it last failed."""

    offset: int
    state: RecordState
    attempts: int
    until_ms: int | None
    worker: str | None
    error: str | None


@dataclass(frozen=True, slots=True)
class QueuePartition:
    """Where a queue stands in one partition. `error` says why it cannot read on, or why a figure is None."""

    topic: str
    partition: int
    finished_below: int
    end_offset: int | None
    ready: int
    leased: int
    waiting: int
    oldest: UnfinishedRecord | None
    oldest_age_seconds: float | None
    error: str | None


@dataclass(frozen=True, slots=True)
class StuckKey:
    """A key whose `oldest` record has so many others `behind` it. `key` holds at most its first 32 bytes."""

    topic: str
    partition: int
    key: bytes
    oldest: UnfinishedRecord
    behind: int


@dataclass(frozen=True, slots=True)
class QueueDescription(QueueSummary):
    """The same, with each partition and, for a queue with key order, up to 20 keys that hold up others."""

    partitions: list[QueuePartition]
    stuck_keys: list[StuckKey]


def summary(queue: pb.QueueSummary) -> QueueSummary:
    return QueueSummary(**_summary_fields(queue))


def description(reply: pb.DescribeQueueResponse) -> QueueDescription:
    return QueueDescription(
        **_summary_fields(reply.queue),
        partitions=[_partition(each) for each in reply.partitions],
        stuck_keys=[StuckKey(k.topic, k.partition, k.key, _record(k.oldest), k.behind) for k in reply.stuck_keys],
    )


def _summary_fields(queue: pb.QueueSummary) -> dict[str, Any]:
    settings = queue.settings
    return {
        **{name: getattr(queue, name) for name in ("name", "paused", "dispatcher", "workers", "dead", "removed")},
        **{name: getattr(settings, name) for name in ("key_order", "attempts", "dead_letters")},
        **{name: getattr(settings, f"{name}_ms") / 1000 for name in ("lease", "backoff", "max_backoff", "max_lease")},
        **{name: getattr(queue.counts, name) for name in ("ready", "leased", "waiting", "blocked", "delayed")},
        "topics": list(settings.topics),
        "oldest_age_seconds": optional(queue, "oldest_age_seconds"),
        "error": queue.error.message or queue.dead_letter_trouble or None,
    }


def _partition(each: pb.QueuePartition) -> QueuePartition:
    return QueuePartition(
        topic=each.topic,
        partition=each.partition,
        finished_below=each.finished_below,
        end_offset=optional(each, "end_offset"),
        ready=each.counts.ready,
        leased=each.counts.leased,
        waiting=each.counts.waiting,
        oldest=_record(each.oldest) if each.HasField("oldest") else None,
        oldest_age_seconds=optional(each, "oldest_age_seconds"),
        error=each.stop_message or each.error.message or None,
    )


def _record(record: pb.UnfinishedRecord) -> UnfinishedRecord:
    return UnfinishedRecord(
        offset=record.offset,
        state=_STATES.get(record.state, "unknown"),
        attempts=record.attempts,
        until_ms=optional(record, "until_ms"),
        worker=record.worker_id or None,
        error=record.error or None,
    )
