"""What a queue knows of itself, for an operator. The ends of its partitions and its records' ages are added later."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from skidway.coordinator.queues.backlog import Moment
from skidway.coordinator.queues.bitmaps import BIT, lowest
from skidway.coordinator.queues.chunks import PLAIN_KEY_BYTES
from skidway.coordinator.queues.key_order import NO_HEAD
from skidway.coordinator.queues.pages import State
from skidway.coordinator.queues.partition import QueuePartition
from skidway.coordinator.queues.queue import Queue
from skidway.coordinator.queues.reads import PartitionReader
from skidway.v1 import queue_pb2 as pb

_STUCK_KEYS = 20
_KEYS_SEARCHED = 20_000
_RECORD_STATES = {
    State.LEASED: pb.RECORD_STATE_LEASED,
    State.BACKING_OFF: pb.RECORD_STATE_BACKING_OFF,
    State.DEAD: pb.RECORD_STATE_DYING,
    State.REMOVED: pb.RECORD_STATE_DYING,
}


class PartitionView(NamedTuple):
    message: pb.QueuePartition
    topic_id: str
    oldest_due: int
    """The first unfinished offset that is not delayed, or else the cursor."""
    redrive_end: int | None


class QueueView(NamedTuple):
    summary: pb.QueueSummary
    partitions: list[PartitionView]
    events: dict[str, int]


def settings_of(queue: Queue) -> pb.QueueSummary:
    return pb.QueueSummary(name=queue.name, settings=queue.settings, paused=queue.paused)


def view(queue: Queue, now: Moment) -> QueueView:
    queue.backlog.refresh_unblocked()
    summary = settings_of(queue)
    summary.workers = len({*queue.backlog.holders, *(demand.worker_id for demand in queue.demands)})
    summary.dead = queue.dead + sum(partition.tally.dead for partition in queue.partitions)
    summary.removed = queue.removed + sum(p.tally.removed + p.skipped.offsets for p in queue.partitions)
    summary.dead_letter_trouble = queue.letters.trouble
    run_due_ms = now.wall_ms + (queue.backlog.run_timers.earliest() - now.seconds) * 1000
    if (due_ms := min(run_due_ms, queue.backlog.page_timers.earliest())) < math.inf:
        summary.next_due_ms = min(round(due_ms), 2**63 - 1)
    partitions = [
        _partition_view(reader, now)
        for _, reader in sorted(queue.readers.items())
        if not (p := reader.partition).redriven or p.pages or p.cursor < p.redrive_end
    ]
    return QueueView(summary, partitions, dict(queue.backlog.events))


def _partition_view(reader: PartitionReader, now: Moment) -> PartitionView:
    partition, tally = reader.partition, reader.partition.tally
    waiting, dying = tally.delayed + tally.backing_off, tally.dead + tally.removed
    counts = pb.QueueCounts(
        ready=tally.unfinished - tally.leased - waiting - dying,
        leased=tally.leased,
        waiting=waiting,
        dying=dying + partition.skipped.offsets,
        blocked=tally.blocked,
        delayed=tally.delayed,
    )
    message = pb.QueuePartition(
        topic=partition.topic,
        partition=partition.number,
        cursor=partition.cursor,
        finished_below=partition.cursor,
        counts=counts,
        redriven=partition.redriven,
    )
    message.stop_reason, message.stop_message = _why_stopped(reader)
    if partition.bases:
        first = partition.pages[partition.bases[0]]
        message.finished_below = first.base + lowest(first.unfinished)
        message.oldest.CopyFrom(_unfinished(partition, message.finished_below, now))
    oldest_due = partition.cursor
    if tally.unfinished > tally.delayed:
        page = next(page for base in partition.bases if (page := partition.pages[base]).unfinished != page.delayed)
        oldest_due = page.base + lowest(page.unfinished & ~page.delayed)
    redrive_end = partition.redrive_end if partition.redriven else None
    return PartitionView(message, partition.info.id, oldest_due, redrive_end)


def _why_stopped(reader: PartitionReader) -> tuple[pb.StopReason.ValueType, str]:
    partition, usage = reader.partition, reader.partition.backlog.usage
    if reader.trouble:
        return pb.STOP_REASON_UNREADABLE, f"the partition cannot be read: {reader.trouble}"
    if partition.keys is not None and partition.keys.waits_for_lease():
        return pb.STOP_REASON_UNKNOWN_KEY, (
            f"offset {partition.keys.scanned} is leased and is no longer in the log, so its key is unknown: later "
            "records wait until that lease ends"
        )
    match reason := partition.budget_stop():
        case pb.STOP_REASON_PAGES:
            what = f"the pages that hold unfinished records are at {usage.pages}"
            remedy = "it goes on as delays end and stuck records finish"
        case pb.STOP_REASON_ATTEMPTS:
            what = f"the records that are leased, backing off or dying are at {usage.tried}"
            remedy = "it goes on as they finish, so find out why they fail"
        case pb.STOP_REASON_KEYS:
            what = f"the keys that have an unfinished record are at {usage.keys}"
            remedy = "it goes on as they finish; long delays are better sent to a queue without key order"
        case _:
            return reason, ""
    return reason, f"{what}: {remedy}"


def _unfinished(partition: QueuePartition, offset: int, now: Moment) -> pb.UnfinishedRecord:
    page = partition.page_at(offset)
    slot = offset - page.base
    if page.delayed & BIT[slot]:
        return pb.UnfinishedRecord(offset=offset, state=pb.RECORD_STATE_DELAYED, until_ms=page.due_ms_of(slot))
    run = next((run for run in page.runs if run.mask & BIT[slot]), None)
    if run is None:
        return pb.UnfinishedRecord(offset=offset, state=pb.RECORD_STATE_READY)
    at = partition.backlog.run_timers.at(run)
    return pb.UnfinishedRecord(
        offset=offset,
        state=_RECORD_STATES.get(run.state, pb.RECORD_STATE_READY),
        attempts=run.attempts,
        until_ms=None if at == math.inf else now.wall_ms + round((at - now.seconds) * 1000),
        worker_id=run.worker_id,
        error=run.error,
    )


def stuck_keys(queue: Queue, now: Moment) -> list[pb.StuckKey]:
    """Keys whose oldest record only waits for a worker come last."""

    def candidates() -> Iterator[tuple[bool, int, QueuePartition, bytes, int]]:
        for partition in queue.partitions:
            for key, followers in partition.keys.followers.items() if partition.keys else ():
                if partition.keys and (head := partition.keys.heads[key]) != NO_HEAD:
                    page = partition.page_at(head)
                    yield not page.fresh & BIT[head - page.base], followers.count, partition, key, head

    found = heapq.nlargest(_STUCK_KEYS, islice(candidates(), _KEYS_SEARCHED), key=lambda each: each[:2])
    return [
        pb.StuckKey(
            topic=partition.topic,
            partition=partition.number,
            key=key[:PLAIN_KEY_BYTES],
            key_is_cut=len(key) > PLAIN_KEY_BYTES,
            oldest=_unfinished(partition, head, now),
            behind=behind,
        )
        for _, behind, partition, key, head in found
    ]
