"""Dead letters, in three steps: a record's death is replicated, its letter is written, and only then is it finished.

A new dispatcher repeats what was under way, so a letter can be written twice and cannot be lost. While the dead-letter
topic takes no writes, only the dead records wait.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from skidway.coordinator.queues.backlog import Backlog, Has, TopicInfo
from skidway.coordinator.queues.bitmaps import lowest
from skidway.coordinator.queues.pages import Page, State
from skidway.coordinator.queues.partition import REMOVED_ERROR, QueuePartition, Skipped
from skidway.wire.batch import seal_batch
from skidway.wire.compression import Codec
from skidway.wire.errors import Code, Fault
from skidway.wire.queue_headers import FATE_HEADERS, PLACE_HEADERS, REMOVED_HEADER
from skidway.wire.records import Headers, decode_records, encode_record
from skidway.wire.validation import MAX_HEADERS_PER_RECORD

_LAST_OFFSET_HEADER = "skidway-dead-last-offset"
_DROPPED_HEADER = "skidway-dead-dropped-headers"
_OWN_HEADERS = MAX_HEADERS_PER_RECORD - len(PLACE_HEADERS) - len(FATE_HEADERS)

_BATCH_BYTES = 256 * 1024
_ADDED_BYTES = 400
"""More than a letter's own headers take, but for the names and the error in them."""
_RETRY_SECONDS = 0.5
_REFUSALS = (Code.RECORD_TOO_LARGE, Code.INVALID_RECORD)


class Deaths(NamedTuple):
    """Records of one run."""

    base: int
    mask: int
    attempts: int
    error: str
    batches: bytes | None
    """None if they are no longer in the log."""


@dataclass(slots=True)
class Letters:
    """One batch for the dead-letter topic, from one partition. It is written once the state so far is replicated."""

    queue: str
    source: QueuePartition
    rewinds: int
    topic: str
    partition: int
    max_bytes: int
    skipped: Skipped
    deaths: list[Deaths] = field(default_factory=list)

    def build(self, now_ms: int) -> bytes:
        """It reads nothing that changes, so any thread may call it. Old timestamps would let retention delete it."""
        letters: list[tuple[bytes | None, bytes | None, Headers]] = []
        if self.skipped.offsets:
            letters.append(
                self._notice(self.skipped.first, self.skipped.end - 1, self.skipped.offsets, 0, REMOVED_ERROR)
            )
        for base, mask, attempts, error, batches in self.deaths:
            if batches is None:
                last = base + mask.bit_length() - 1
                letters.append(self._notice(base + lowest(mask), last, mask.bit_count(), attempts, error))
                continue
            for record in decode_records(batches):
                headers = self._placed(record.headers, record.offset, record.timestamp_ms)
                letters.append((record.key, record.value, (*headers, *self._fate(attempts, error))))
        body = b"".join(encode_record(delta, 0, *letter) for delta, letter in enumerate(letters))
        batch = seal_batch(body, len(letters), now_ms, now_ms)
        if len(batch) > self.max_bytes:  # The record may have fitted in its own topic only by being compressed.
            return seal_batch(body, len(letters), now_ms, now_ms, codec=Codec.ZSTD)
        return batch

    def _placed(self, headers: Headers, offset: int, timestamp_ms: int) -> Headers:
        if self.source.redriven and tuple(name for name, _ in headers[-len(FATE_HEADERS) :]) == FATE_HEADERS:
            return headers[: -len(FATE_HEADERS)]  # It still names the place that it first came from.
        if len(headers) > _OWN_HEADERS:
            dropped = len(headers) - _OWN_HEADERS + 1
            headers = (*headers[:-dropped], (_DROPPED_HEADER, b"%d" % dropped))
        source = self.source
        return (*headers, *_named(PLACE_HEADERS, source.topic, source.number, offset, source.info.id, timestamp_ms))

    def _fate(self, attempts: int, error: str) -> Headers:
        return _named(FATE_HEADERS, self.queue, attempts, error)

    def _notice(self, first: int, last: int, count: int, attempts: int, error: str) -> tuple[None, None, Headers]:
        place = _named(PLACE_HEADERS[:-1], self.source.topic, self.source.number, first, self.source.info.id)
        extent = _named((_LAST_OFFSET_HEADER, REMOVED_HEADER), last, count)
        return None, None, (*place, *extent, *self._fate(attempts, error))


def _named(names: tuple[str, ...], *values: object) -> Headers:
    return tuple((name, str(value).encode()) for name, value in zip(names, values, strict=True))


class DeadLetterWriter:
    """One batch is under way at a time."""

    def __init__(self, backlog: Backlog) -> None:
        self.retry_at = -math.inf
        self._backlog = backlog
        self._info: TopicInfo | None = None
        self._is_busy = False
        self._failure = ""
        self._refused: dict[Page, str] = {}

    @property
    def trouble(self) -> str:
        self._refused = {page: why for page, why in self._refused.items() if page.unwritable}
        return self._failure or next(iter(self._refused.values()), "")

    def is_free(self, now: float) -> bool:
        return not self._is_busy and now >= self.retry_at

    def follow(self, info: TopicInfo | None) -> None:
        """A change to the dead-letter topic may be what a refused letter needs."""
        if info != self._info:
            self._info, self.retry_at, self._failure = info, -math.inf, ""
            refused, self._refused = self._refused, {}
            for page in refused:
                page.unwritable = 0
                self._backlog.refresh(page)

    def next_letters(self, skipping: list[QueuePartition], now: float) -> Letters | None:
        backlog, info = self._backlog, self._info
        topic, waiting = backlog.settings.dead_letters, backlog.lists[Has.LETTERS]
        if not self.is_free(now):
            return None
        if not (skipping or waiting):
            self._failure = ""
            return None
        if info is None or info.compacts:
            remedy = "does not exist: create it" if info is None else "is compacted: set its cleanup.policy to delete"
            self._fail(f"the dead-letter topic {topic!r} {remedy}", math.inf)
            return None
        source = next(iter(waiting), None) or skipping[0]
        number = source.number % info.partitions
        letters = Letters(backlog.name, source, source.rewinds, topic, number, info.max_message_bytes, source.skipped)
        if source in waiting:
            waiting.move_to_end(source)
            self._fill(letters, min(info.max_message_bytes, _BATCH_BYTES))
        self._is_busy = True
        return letters

    def _fill(self, letters: Letters, room: int) -> None:
        added = _ADDED_BYTES + len(letters.queue) + len(letters.source.topic)
        is_empty = not letters.skipped.offsets
        room -= 0 if is_empty else added + len(REMOVED_ERROR)
        for page in self._backlog.lists[Has.LETTERS][letters.source]:
            for run in page.runs:
                each, batches = added + len(run.error.encode()), None
                if run.state is State.REMOVED:
                    wanted, size = run.mask, each
                    mask = wanted if is_empty or each <= room else 0
                elif run.state is State.DEAD and (wanted := run.mask & page.loaded & ~page.unwritable):
                    count = min(wanted.bit_count(), max(room // 2 // each, is_empty))
                    mask, batches, size = (
                        page.cut(wanted, count, room - count * each, is_empty) if count else (0, b"", 0)
                    )
                    size += each * mask.bit_count()
                else:
                    continue
                if mask:
                    letters.deaths.append(Deaths(page.base, mask, run.attempts, run.error, batches))
                    room, is_empty = room - size, False
                if mask != wanted:
                    return

    def written(self, letters: Letters) -> tuple[int, int]:
        """Returns how many records were dead, and how many removed."""
        source, (_, end, removed), dead = letters.source, letters.skipped, 0
        self._is_busy, self._failure = False, ""
        if removed:
            left = source.skipped.offsets - removed
            source.skipped = Skipped(end, source.skipped.end, left) if left else Skipped()
            self._backlog.changed_cursors[source] = None
        for deaths in letters.deaths:
            page = source.pages.get(deaths.base)
            if page is None or source.rewinds != letters.rewinds:
                continue
            mask = deaths.mask & (page.masks[State.DEAD] | page.masks[State.REMOVED])
            source.discard(page, mask)
            if deaths.batches is None:
                removed += mask.bit_count()
            else:
                dead += mask.bit_count()
        if removed:
            self._backlog.note(
                "records were deleted before their queue had finished them", place=str(source), count=removed
            )
        return dead, removed

    def failed(self, letters: Letters, fault: Fault, now: float) -> None:
        self._is_busy = False
        first = letters.deaths[0] if len(letters.deaths) == 1 and not letters.skipped.offsets else None
        if fault.code not in _REFUSALS or first is None or first.batches is None or first.mask.bit_count() > 1:
            self._fail(f"the dead-letter topic {letters.topic!r} takes no writes: {fault}", now + _RETRY_SECONDS)
        elif (page := letters.source.pages.get(first.base)) is not None:
            place = f"offset {first.base + lowest(first.mask)} of {letters.source}"
            self._refused[page] = f"the dead-letter topic {letters.topic!r} refuses {place}: {fault}"
            self._backlog.note("a dead letter was refused", reason=self._refused[page])
            page.unwritable |= first.mask & page.masks[State.DEAD]
            self._backlog.refresh(page)

    def _fail(self, reason: str, retry_at: float) -> None:
        if not self._failure:
            self._backlog.note("a queue cannot write its dead letters", reason=reason)
        self._failure, self.retry_at = reason, retry_at
