"""How queues are stored in the topic __skidway_queues.

Key and value each begin with a format version. The last record of a key is the whole truth about it, so compaction
changes nothing that a dispatcher reads. A page is one record, which is rewritten whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from skidway.coordinator.queues.backlog import Moment, TopicInfo
from skidway.coordinator.queues.bitmaps import from_bytes, lowest, span, to_bytes
from skidway.coordinator.queues.pages import Page, Run, State
from skidway.coordinator.queues.partition import QueuePartition, Skipped
from skidway.coordinator.queues.queue import Queue
from skidway.coordinator.state_machine import StateRecord
from skidway.internal.v1 import queue_state_pb2 as pb
from skidway.wire.errors import Code, Fault

_VERSION = b"\x01"
_STORED_STATES = {
    State.LEASED: pb.STORED_RUN_STATE_LEASED,
    State.DEAD: pb.STORED_RUN_STATE_DEAD,
    State.REMOVED: pb.STORED_RUN_STATE_REMOVED,
}
_STATES = {stored: state for state, stored in _STORED_STATES.items()}


def _record(key: pb.QueueKey, value: bytes | None) -> StateRecord:
    return StateRecord(_VERSION + key.SerializeToString(), None if value is None else _VERSION + value)


PROBE = _record(pb.QueueKey(probe=True), b"")


def ids_record(reserved_below: int) -> StateRecord:
    return _record(pb.QueueKey(ids=True), pb.StoredIds(reserved_below=reserved_below).SerializeToString())


def tombstone(progress_id: int, base: int | None = None) -> StateRecord:
    return _record(pb.QueueKey(progress=progress_id, page=base), None)


def changes(queue: Queue) -> Iterator[StateRecord]:
    """What has changed in the queue, in an order of which every prefix is safe to recover.

    A cursor that came before its pages would pass their records as finished. A queue's own record comes after all that
    it needs, and before the tombstones of what it no longer does.
    """
    backlog = queue.backlog
    pages, cursors = backlog.changed_pages, backlog.changed_cursors
    backlog.changed_pages, backlog.changed_cursors = {}, {}
    yield from (page_record(partition, base) for partition, base in pages if not partition.closed)
    yield from (cursor_record(queue, partition) for partition in cursors if not partition.closed)
    if queue.is_changed and not queue.is_forgotten:
        queue.is_changed, queue.is_forgotten = False, queue.is_deleted
        yield _queue_record(queue)
    yield from (tombstone(partition.id) for partition in cursors if partition.closed)
    yield from (tombstone(partition.id, base) for partition, base in pages if partition.closed)


def _queue_record(queue: Queue) -> StateRecord:
    stored = pb.StoredQueue(
        id=queue.id,
        settings=queue.settings,
        paused=queue.paused,
        request_id=queue.request_id,
        dead=queue.dead,
        removed=queue.removed,
    )
    return _record(pb.QueueKey(queue=queue.name), None if queue.is_deleted else stored.SerializeToString())


def cursor_record(queue: Queue, partition: QueuePartition) -> StateRecord:
    stored = pb.StoredCursor(
        queue_id=queue.id,
        topic=partition.topic,
        topic_id=partition.info.id,
        partition=partition.number,
        cursor=partition.cursor,
        epochs=[epoch for epoch, _ in partition.epochs],
        epoch_starts=[start for _, start in partition.epochs],
        redrive_end=partition.redrive_end,
    )
    if partition.skipped.offsets:
        stored.skipped_first, stored.skipped_end, stored.skipped_count = partition.skipped
    return _record(pb.QueueKey(progress=partition.id), stored.SerializeToString())


def page_record(partition: QueuePartition, base: int) -> StateRecord:
    page = partition.pages.get(base)
    if page is None:
        return tombstone(partition.id, base)
    stored = pb.StoredPage(unfinished=to_bytes(page.unfinished))
    if page.delayed or page.unchecked:
        stored.delayed = to_bytes(page.delayed | page.unchecked)
        stored.due_ms = 0 if page.unchecked else int(page.due_ms)
    # Messages that are joined read as one, so a run is encoded only when it has changed.
    value = b"".join([stored.SerializeToString(), *[run.encoded or _encode_run(run) for run in page.runs]])
    return _record(pb.QueueKey(progress=partition.id, page=base), value)


def _encode_run(run: Run) -> bytes:
    shift, page = lowest(run.mask), pb.StoredPage()
    page.runs.add(
        shift=shift,
        bitmap=to_bytes(run.mask >> shift),
        state=_STORED_STATES.get(run.state),
        attempts=run.attempts,
        isolation=run.isolation,
        lease_id=run.lease_id,
        worker_id=run.worker_id,
        retry_ms=run.retry_ms,
        wait_ms=run.wait_ms,
        error=run.error,
    )
    run.encoded = page.SerializeToString()
    return run.encoded


@dataclass(slots=True)
class Replayed:
    """The last stored value of every key."""

    reserved_below: int = 0
    queues: dict[str, pb.StoredQueue] = field(default_factory=dict)
    cursors: dict[int, pb.StoredCursor] = field(default_factory=dict)
    pages: dict[tuple[int, int], bytes] = field(default_factory=dict)
    """Still encoded, which takes far less memory."""

    def add(self, record: StateRecord) -> None:
        if record.key[:1] != _VERSION or (record.value is not None and record.value[:1] != _VERSION):
            raise Fault(Code.INTERNAL, "a record of their state has a format of a later release: upgrade this broker")
        try:
            self._add(pb.QueueKey.FromString(record.key[1:]), None if record.value is None else record.value[1:])
        except DecodeError as error:
            raise Fault(Code.INTERNAL, f"a record of their state cannot be decoded ({error})") from None

    def _add(self, key: pb.QueueKey, value: bytes | None) -> None:
        kind = key.WhichOneof("kind")
        if kind is None:
            raise Fault(Code.INTERNAL, "a record of their state is of a kind from a later release: upgrade this broker")
        if kind == "ids":
            self.reserved_below = pb.StoredIds.FromString(value or b"").reserved_below
        elif kind == "queue":
            self.queues.pop(key.queue, None)
            if value is not None:
                self.queues[key.queue] = pb.StoredQueue.FromString(value)
        elif key.HasField("page"):
            self.pages.pop((key.progress, key.page), None)
            if value is not None:
                self.pages[key.progress, key.page] = value
        elif kind == "progress":
            self.cursors.pop(key.progress, None)
            if value is not None:
                self.cursors[key.progress] = pb.StoredCursor.FromString(value)


def load_cursor(queue: Queue, progress_id: int, stored: pb.StoredCursor, info: TopicInfo) -> QueuePartition:
    partition = queue.add_partition((stored.topic, stored.partition), info, stored.cursor, progress_id)
    partition.epochs = list(zip(stored.epochs, stored.epoch_starts, strict=True))
    partition.redrive_end = stored.redrive_end
    partition.skipped = Skipped(stored.skipped_first, stored.skipped_end, stored.skipped_count)
    return partition


def load_page(partition: QueuePartition, base: int, value: bytes, now: Moment) -> int:
    """Returns the number of its runs."""
    backlog, stored = partition.backlog, pb.StoredPage.FromString(value)
    unfinished = from_bytes(stored.unfinished)
    # The cursor that should have followed may not have been stored. Nobody was told of anything beyond the old one.
    valid = unfinished & span(0, partition.cursor - base)
    if valid != unfinished:
        backlog.changed_pages[partition, base] = None
    if not valid:
        return 0
    page = partition.add_page(base)
    page.unfinished = valid
    for run in stored.runs:
        if mask := from_bytes(run.bitmap) << run.shift & valid:
            _load_run(page, run, mask, now)
    page.delayed = page.untimed = from_bytes(stored.delayed) & page.fresh
    page.untimed_ms = stored.due_ms
    backlog.page_timers.set(page, page.due_ms)
    page.blocked = 0 if partition.keys is None else valid & ~page.masks[State.REMOVED]
    backlog.refresh(page)
    return len(stored.runs)


def _load_run(page: Page, stored: pb.StoredRun, mask: int, now: Moment) -> None:
    backlog, state = page.partition.backlog, _STATES.get(stored.state, State.BACKING_OFF)
    run = Run(page, mask, state, stored.attempts, stored.isolation, stored.error, stored.lease_id, stored.worker_id)
    run.since, run.retry_ms, run.wait_ms = now.seconds, stored.retry_ms, stored.wait_ms
    if state is State.LEASED:
        # Two machines share no clock, and a whole new duration cannot end before the old one would have.
        backlog.hold(run, now.seconds + run.wait_ms / 1000)
        return
    page.add(run)
    if state is State.BACKING_OFF:
        backlog.run_timers.set(run, now.seconds + max(0, min(run.wait_ms, run.retry_ms - now.wall_ms)) / 1000)
