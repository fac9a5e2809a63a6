"""A queue's progress in the public form that a backup keeps, and a new queue made from that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from skidway.coordinator.queues.bitmaps import from_bytes, lowest, span, to_bytes
from skidway.coordinator.queues.limits import MAX_EXPORTED_RUNS
from skidway.coordinator.queues.pages import Page, Run, State
from skidway.coordinator.queues.partition import QueuePartition
from skidway.coordinator.queues.queue import Place, Queue
from skidway.v1 import queue_pb2 as pb

_RESTORED_ERROR = "it was dead when its queue was backed up"


def export(queue: Queue) -> pb.ExportQueueResponse:
    response = pb.ExportQueueResponse(settings=queue.settings, paused=queue.paused)
    response.progress.dead, response.progress.removed = queue.dead, queue.removed
    room = MAX_EXPORTED_RUNS
    for _, reader in sorted(queue.readers.items()):
        partition = reader.partition
        part = response.progress.partitions.add(
            topic=partition.topic,
            partition=partition.number,
            cursor=partition.cursor,
            redrive_end=partition.redrive_end,
        )
        for base in partition.bases:
            groups = _by_fate(partition.pages[base])
            if len(groups) > room:
                part.cursor, response.approximate = base + lowest(partition.pages[base].unfinished), True
                break
            room -= len(groups)
            for (attempts, dead), mask in groups.items():
                bitmap = to_bytes(mask >> lowest(mask))
                part.unfinished.add(first_offset=base + lowest(mask), bitmap=bitmap, attempts=attempts, dead=dead)
    return response


def _by_fate(page: Page) -> dict[tuple[int, bool], int]:
    groups: dict[tuple[int, bool], int] = defaultdict(int)
    untried = page.unfinished
    for run in page.runs:
        groups[run.attempts - (run.state is State.LEASED), run.state >= State.DEAD] |= run.mask
        untried ^= run.mask
    if untried:
        groups[0, False] |= untried
    return groups


def restore(queue: Queue, progress: pb.QueueProgress, ends: Mapping[Place, int]) -> None:
    """Into a queue that has just been made."""
    queue.dead, queue.removed = progress.dead, progress.removed
    for part in progress.partitions:
        if (partition := queue.partition((part.topic, part.partition))) is None:
            continue
        end = ends.get((part.topic, part.partition), 0)
        partition.cursor, partition.redrive_end = min(part.cursor, end), min(part.redrive_end, end)
        for offsets in part.unfinished:
            _restore_offsets(partition, offsets)


def _restore_offsets(partition: QueuePartition, offsets: pb.UnfinishedOffsets) -> None:
    backlog, size = partition.backlog, partition.backlog.budgets.page_offsets
    base = offsets.first_offset - offsets.first_offset % size
    bits = from_bytes(offsets.bitmap) << offsets.first_offset - base
    while bits:
        page = partition.pages.get(base)
        if mask := bits & span(0, min(size, partition.cursor - base)) & ~(0 if page is None else page.unfinished):
            page = page or partition.add_page(base)
            page.unfinished |= mask
            page.blocked |= 0 if partition.keys is None else mask
            if offsets.dead:
                page.kill(mask, State.DEAD, offsets.attempts, _RESTORED_ERROR)
            elif offsets.attempts:
                page.add(Run(page, mask, State.DUE, offsets.attempts))
            else:
                page.unchecked |= mask
            backlog.changed(page)
        base, bits = base + size, bits >> size
