"""Fetches ahead of the application, on one stream for each leader. Lives on the I/O thread.

It holds at most `buffer_bytes` and one reply from each leader. A position outside the log is reported and never moved,
unless the application asked for deleted records to be skipped.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections import deque
from typing import NamedTuple

from skidway.client import _runtime
from skidway.client._cluster import Cluster, Route
from skidway.client._errors import (
    OffsetOutOfRangeError,
    RecordsDeletedError,
    SkidwayError,
    UnavailableError,
    from_fault,
)
from skidway.client._link import Lost, Stream
from skidway.client._pace import RETRY_PAUSE
from skidway.client._slots import Chunk, Options, Slot, Slots
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import CODEC_MASK, iter_batches
from skidway.wire.errors import Code, Fault

_TICK = 0.25
# A fetch that the first byte ends loses nothing by a longer wait. It is still overdue before a frozen leader is fenced.
_IDLE_WAIT = 2.0
_OVERDUE = 0.5
_GIVE_UP = 10.0
_CHUNK_BYTES = 64 * 1024
_REPLY_BYTES = 4 * 1024 * 1024
# Metadata decides whether a topic is really gone.
_MAYBE_NEW = (Code.UNKNOWN_TOPIC, Code.UNKNOWN_PARTITION)


class _Asked(NamedTuple):
    slot: Slot
    generation: int
    offset: int


class _Feed(NamedTuple):
    """A stream, and its unanswered requests with the time by which each should be answered."""

    stream: Stream[pb.FetchStreamResponse]
    requests: deque[tuple[float, list[_Asked]]]


_FeedId = tuple[int, Route]


class Fetcher:
    def __init__(self, options: Options, slots: Slots, cluster: Cluster) -> None:
        self._options = options
        self._slots = slots
        self._cluster = cluster
        self._feeds: dict[_FeedId, _Feed] = {}
        self._counter = itertools.count(1)
        self._timer: asyncio.Handle | None = None
        self._scheduled = False
        self._stopped = False

    def poke(self) -> None:
        if not self._scheduled and not self._stopped:
            self._scheduled = True
            if self._timer is not None:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_soon(self._pump)

    def stop(self) -> None:
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()
        while self._feeds:
            self._feeds.popitem()[1].stream.close()

    def _pump(self) -> None:
        self._scheduled = False
        now = time.monotonic()
        wanted: dict[int, list[Slot]] = {}
        pause = _TICK
        if (refusal := self._cluster.refusal()) is not None:
            self._slots.fail_once(from_fault(refusal, f"Cannot log in: {refusal}."))
        for slot in self._slots.all():
            if not self._wants_records(slot):
                slot.failing_since = None
                continue
            self._report_if_stuck(slot, now)
            leader = self._leader(slot)
            if leader is None:
                self._note_trouble(slot, "it has no leader", now)
                self._cluster.refresh_soon()
            elif slot.retry_at > now:
                pause = min(pause, slot.retry_at - now)
            else:
                wanted.setdefault(leader, []).append(slot)
        self._timer = asyncio.get_running_loop().call_later(pause, self._pump)
        self._watch(now)
        for leader, slots in wanted.items():
            if (route := self._cluster.route(leader)) is not None:
                self._ask((leader, route), slots, now)
            else:
                for slot in slots:
                    self._note_trouble(slot, "no broker can be reached", now)

    def _wants_records(self, slot: Slot) -> bool:
        return (
            slot.position is not None
            and slot.live
            and not (slot.paused or slot.must_commit_origin or slot.error)
            and slot.buffered < self._options.partition_bytes
            and self._slots.buffered < self._options.buffer_bytes
            and (slot.fetch_offset < slot.end or (slot.fetch_offset > slot.end and not slot.verified))
        )

    def _leader(self, slot: Slot) -> int | None:
        return self._cluster.leader(*slot.name)[0]

    def _ask(self, feed_id: _FeedId, slots: list[Slot], now: float) -> None:
        route, options = feed_id[1], self._options
        if (feed := self._feeds.get(feed_id)) is None:
            on_reply, on_end = functools.partial(self._on_reply, feed_id), functools.partial(self._on_end, feed_id)
            stream = Stream(route.link, pb.FetchStreamRequest, pb.FetchStreamResponse, on_reply, on_end)
            feed = self._feeds[feed_id] = _Feed(stream, deque())
        wait = options.max_wait
        if options.min_bytes == 1 and not options.to_end and not any(slot.failing_since for slot in slots):
            wait = max(wait, _IDLE_WAIT)
        if feed.requests:
            # A second request ends the wait of the first, after which all are asked for together.
            asking = {(asked.slot, asked.generation) for asked in feed.requests[0][1]}
            slots, wait = [slot for slot in slots if (slot, slot.generation) not in asking], 0.0
            if not slots or len(feed.requests) > 1:
                return
        with self._slots.lock:
            asks = [_Asked(slot, slot.generation, slot.fetch_offset) for slot in sorted(slots, key=lambda s: s.served)]
        request = pb.FetchStreamRequest(
            request_id=next(self._counter),
            min_bytes=1 if options.to_end else options.min_bytes,
            max_wait_ms=round(wait * 1000),
            max_bytes=max(options.min_bytes, min(_REPLY_BYTES, options.buffer_bytes // 2)),
            partition_max_bytes=options.partition_bytes,
            leader_only=route.direct,
        )
        for slot, _, offset in asks:
            request.positions.add(topic=slot.name.topic, partition=slot.id[1], offset=offset, topic_id=slot.id[0])
        feed.requests.append((now + wait, asks))
        feed.stream.send(request)

    def _watch(self, now: float) -> None:
        for feed_id, feed in list(self._feeds.items()):
            link = feed.stream.link
            if not feed.requests:
                if link.retired:
                    self._feeds.pop(feed_id).stream.close()
            elif (late := now - feed.requests[0][0]) > _GIVE_UP:
                self._on_end(feed_id, Lost(link.address, "no answer", silent=True))
            elif late > _OVERDUE:
                # If the leader or the way to it changes, its partitions are simply asked for on another stream.
                self._cluster.check(link)
                if any(self._leader(asked.slot) == feed_id[0] for asked in feed.requests[0][1]):
                    self._cluster.refresh_soon()

    def _on_end(self, feed_id: _FeedId, fault: Fault) -> None:
        feed = self._feeds.pop(feed_id)
        feed.stream.close()
        self._cluster.report(feed.stream.link, fault)
        for _, asks in feed.requests:
            for slot, _, _ in asks:
                if self._leader(slot) == feed_id[0]:
                    self._retry_later(slot, fault)
        self.poke()

    def _on_reply(self, feed_id: _FeedId, reply: pb.FetchStreamResponse) -> None:
        if (feed := self._feeds.get(feed_id)) is None:
            return
        if not feed.requests or len(reply.results) != len(feed.requests[0][1]):
            self._on_end(feed_id, Lost(feed.stream.link.address, "its reply does not match the request"))
            return
        news = self._options.to_end
        for asked, result in zip(feed.requests.popleft()[1], reply.results, strict=True):
            slot = asked.slot
            outcome: list[Chunk] | SkidwayError
            try:
                if result.HasField("error"):
                    raise Fault.from_proto(result.error)
                outcome = split(result.batches, asked.offset)
            except Fault as fault:
                if fault.code.retriable or fault.code in _MAYBE_NEW:
                    self._cluster.refresh_soon()
                    self._cluster.check(feed.stream.link)
                    self._retry_later(slot, fault)
                    continue
                outcome = self._judge(asked, result, fault)
            slot.failing_since = None
            if outcome:
                slot.served, news = next(self._counter), True
            self._slots.fetched(*asked, outcome)
        if news:
            self._slots.tell()
        self.poke()

    def _judge(self, asked: _Asked, result: pb.FetchedBatches, fault: Fault) -> list[Chunk] | SkidwayError:
        slot, generation, offset = asked
        topic, partition = slot.name
        where, start = f"topic {topic!r} partition {partition}", result.log_start_offset
        if fault.code is not Code.OFFSET_OUT_OF_RANGE:
            return from_fault(fault, f"Cannot read {where} at offset {offset}: {fault}")
        if offset >= start:
            return OffsetOutOfRangeError(
                f"Offset {offset} is beyond the end of {where}, which is {result.high_watermark}. Either the offset is "
                "wrong or the log has lost records. Seek, or move the group with `skidway group seek`.",
                code=fault.code.name,
            )
        if slot.floating:
            slot.origin = start
        elif not self._options.skip_deleted:
            error = RecordsDeletedError(
                f"{start - offset} records of {where} (offsets {offset} to {start - 1}) were deleted before they were "
                f"read. Seek to {start}, or pass skip_deleted=True, to go on without them.",
                code=fault.code.name,
            )
            error.topic, error.partition, error.offset, error.missing = topic, partition, offset, start - offset
            return error
        elif generation == slot.generation:
            _runtime.warn(
                "skipped deleted records", topic=topic, partition=partition, offset=offset, missing=start - offset
            )
        return [Chunk(b"", start)]

    def _retry_later(self, slot: Slot, fault: Fault) -> None:
        now = time.monotonic()
        slot.retry_at = now + min(_TICK, RETRY_PAUSE / 2 + (now - (slot.failing_since or now)) / 10)
        self._note_trouble(slot, fault.message.rstrip("."), now)

    def _note_trouble(self, slot: Slot, trouble: str, now: float) -> None:
        slot.failing_since, slot.trouble = slot.failing_since or now, trouble

    def _report_if_stuck(self, slot: Slot, now: float) -> None:
        if slot.failing_since is not None and now - slot.failing_since >= self._options.timeout:
            topic, partition = slot.name
            report_stall(
                self._options, self._slots, self._cluster, f"read topic {topic!r} partition {partition}", slot.trouble
            )
            for other in self._slots.all():  # One report covers them all.
                other.failing_since = None


def report_stall(options: Options, slots: Slots, cluster: Cluster, what: str, trouble: str) -> None:
    """A consumer that is to finish raises. One that runs for ever says so and waits for the cluster to return."""
    causes = "; ".join(dict.fromkeys(filter(None, [trouble, *cluster.trouble().split("; ")])))
    if options.to_end:
        slots.fail(UnavailableError(f"Could not {what} for {options.timeout:g} s ({causes})."))
    else:
        _runtime.warn(f"cannot {what}; still trying", cause=causes)


def split(batches: bytes, offset: int) -> list[Chunk]:
    """Cuts a reply into chunks. A compressed batch ends its chunk, since nothing says how far it expands."""
    chunks: list[Chunk] = []
    start = next_offset = 0
    for position, header in iter_batches(batches):
        end, next_offset = position + header.size, header.next_offset
        if next_offset <= offset:
            start = end
        elif end - start >= _CHUNK_BYTES or header.attributes & CODEC_MASK:
            chunks.append(Chunk(batches[start:end], next_offset))
            start = end
    if start < len(batches):
        chunks.append(Chunk(batches[start:], next_offset))
    return chunks
