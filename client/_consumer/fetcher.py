"""Fetches ahead of the application, on one stream for each leader. Lives on the I/O thread.

It holds at most `buffer_bytes` and one reply from each leader. A position outside the log is reported and never moved,
unless the application asked for deleted records to be skipped.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from skidway.client._connection import io_thread
from skidway.client._connection.backoff import RETRY_PAUSE
from skidway.client._connection.cluster import Cluster, Route
from skidway.client._connection.link import Lost
from skidway.client._connection.native import monotonic
from skidway.client._connection.record_stream import RecordStream
from skidway.client._connection.tasks import Scheduler
from skidway.client._consumer.settings import Settings
from skidway.client._consumer.subscription import Chunk, FetchBuffer, PartitionState, Subscription
from skidway.client._errors import (
    LogTruncatedError,
    OffsetOutOfRangeError,
    RecordsDeletedError,
    SkidwayError,
    UnavailableError,
    from_fault,
    worth_retrying,
)
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import CODEC_MASK, Bytes, iter_batches
from skidway.wire.errors import Code, Fault

_TICK = 0.25
# A fetch that the first byte ends loses nothing by a longer wait. It is still overdue before a frozen leader is fenced.
_IDLE_WAIT = 2.0
_OVERDUE = 0.5
_GIVE_UP = 10.0
_CHUNK_BYTES = 64 * 1024
_REPLY_BYTES = 4 * 1024 * 1024


class _Asked(NamedTuple):
    state: PartitionState
    buffer: FetchBuffer
    offset: int


class _FetchStream(NamedTuple):
    """A stream, and its unanswered requests with the time by which each should be answered."""

    stream: RecordStream[pb.FetchStreamResponse]
    requests: deque[tuple[float, list[_Asked]]]


_StreamId = tuple[int, Route]


class Fetcher:
    def __init__(self, settings: Settings, subscription: Subscription, cluster: Cluster) -> None:
        self._settings = settings
        self._subscription = subscription
        self._cluster = cluster
        self._streams: dict[_StreamId, _FetchStream] = {}
        self._counter = itertools.count(1)
        self._scheduler = Scheduler(self._pump)
        self.poke = self._scheduler.poke

    def stop(self) -> None:
        self._scheduler.stop()
        while self._streams:
            self._streams.popitem()[1].stream.close()

    def _pump(self) -> None:
        now = monotonic()
        wanted: dict[int, list[PartitionState]] = {}
        pause, full = _TICK, self._subscription.is_full()
        if (refusal := self._cluster.refusal()) is not None:
            self._subscription.fail_once(from_fault(refusal, f"Cannot log in: {refusal}."))
        for state in self._subscription.all():
            if full or not self._wants_records(state):
                state.failing_since = None
                continue
            self._report_if_stuck(state, now)
            leader = self._leader(state)
            if leader is None:
                self._note_trouble(state, "it has no leader", now)
                self._cluster.refresh_soon()
            elif state.retry_at > now:
                pause = min(pause, state.retry_at - now)
            else:
                wanted.setdefault(leader, []).append(state)
        self._scheduler.run_in(pause)
        self._watch(now)
        for leader, states in wanted.items():
            if (route := self._cluster.route(leader)) is not None:
                self._ask((leader, route), states, now)
            else:
                for state in states:
                    self._note_trouble(state, "no broker can be reached", now)

    def _wants_records(self, state: PartitionState) -> bool:
        buffer = state.buffer
        return (
            state.position is not None
            and state.live
            and not (state.paused or state.must_commit_origin or buffer.error)
            and buffer.size < self._settings.partition_bytes
            and (buffer.next_offset < state.end or (buffer.next_offset > state.end and not buffer.verified))
        )

    def _leader(self, state: PartitionState) -> int | None:
        return self._cluster.leader(*state.name)[0]

    def _ask(self, stream_id: _StreamId, states: list[PartitionState], now: float) -> None:
        route, settings = stream_id[1], self._settings
        if (fetch := self._streams.get(stream_id)) is None:
            on_reply, on_end = functools.partial(self._on_reply, stream_id), functools.partial(self._on_end, stream_id)
            stream = RecordStream(route.link, pb.FetchStreamRequest, pb.FetchStreamResponse, on_reply, on_end)
            fetch = self._streams[stream_id] = _FetchStream(stream, deque())
        wait = settings.max_wait
        if settings.min_bytes == 1 and not settings.to_end and not any(state.failing_since for state in states):
            wait = max(wait, _IDLE_WAIT)
        if fetch.requests:
            # A second request ends the wait of the first, after which all are asked for together.
            asking = {(asked.state, asked.buffer) for asked in fetch.requests[0][1]}
            states, wait = [state for state in states if (state, state.buffer) not in asking], 0.0
            if not states or len(fetch.requests) > 1:
                return
        asks = [_Asked(s, buffer := s.buffer, buffer.next_offset) for s in sorted(states, key=lambda s: s.served)]
        request = pb.FetchStreamRequest(
            request_id=next(self._counter),
            min_bytes=1 if settings.to_end else settings.min_bytes,
            max_wait_ms=round(wait * 1000),
            max_bytes=max(settings.min_bytes, min(_REPLY_BYTES, settings.buffer_bytes // 2)),
            partition_max_bytes=settings.partition_bytes,
            leader_only=route.direct,
            isolation=settings.isolation,
        )
        for state, buffer, offset in asks:
            request.positions.add(
                topic=state.name.topic,
                partition=state.id[1],
                offset=offset,
                topic_id=state.id[0],
                last_epoch=buffer.epochs.last(offset),
            )
        fetch.requests.append((now + wait, asks))
        fetch.stream.send(request)

    def _watch(self, now: float) -> None:
        for stream_id, fetch in list(self._streams.items()):
            link = fetch.stream.link
            if not fetch.requests:
                if link.retired:
                    self._streams.pop(stream_id).stream.close()
            elif (late := now - fetch.requests[0][0]) > _GIVE_UP:
                self._on_end(stream_id, Lost(link.address, "no answer", silent=True))
            elif late > _OVERDUE:
                # If the leader or the way to it changes, its partitions are simply asked for on another stream.
                self._cluster.check(link)
                if any(self._leader(asked.state) == stream_id[0] for asked in fetch.requests[0][1]):
                    self._cluster.refresh_soon()

    def _on_end(self, stream_id: _StreamId, fault: Fault) -> None:
        fetch = self._streams.pop(stream_id)
        fetch.stream.close()
        self._cluster.report(fetch.stream.link, fault)
        for _, asks in fetch.requests:
            for state, _, _ in asks:
                if self._leader(state) == stream_id[0]:
                    self._retry_later(state, fault)
        self.poke()

    def _on_reply(self, stream_id: _StreamId, reply: pb.FetchStreamResponse, beside: Sequence[Bytes] | None) -> None:
        if (fetch := self._streams.get(stream_id)) is None:
            return
        payloads = [result.batches for result in reply.results] if beside is None else beside
        if not fetch.requests or not len(reply.results) == len(payloads) == len(fetch.requests[0][1]):
            self._on_end(stream_id, Lost(fetch.stream.link.address, "its reply does not match the request"))
            return
        news = self._settings.to_end
        for asked, result, batches in zip(fetch.requests.popleft()[1], reply.results, payloads, strict=True):
            state = asked.state
            outcome: list[Chunk] | SkidwayError
            try:
                if result.HasField("error"):
                    raise Fault.from_proto(result.error)
                outcome = self._take(asked, result, batches)
            except Fault as fault:
                if worth_retrying(fault):
                    self._cluster.refresh_soon()
                    self._cluster.check(fetch.stream.link)
                    self._retry_later(state, fault)
                    continue
                outcome = self._handle_refusal(asked, result, fault)
            state.failing_since = None
            if outcome:
                state.served, news = next(self._counter), True
            self._subscription.fetched(*asked, outcome)
        if news:
            self._subscription.tell()
        self.poke()

    def _take(self, asked: _Asked, result: pb.FetchedBatches, batches: Bytes) -> list[Chunk]:
        _, buffer, offset = asked
        starts = [(result.last_epoch, offset - 1)] if result.HasField("last_epoch") else []
        chunks = split(batches, offset, starts)
        if (chunks or starts) and buffer.next_offset == offset:
            next_offset = chunks[-1].next_offset if chunks else offset
            buffer.epochs.extend(offset, starts, next_offset)
        return chunks

    def _truncated(self, asked: _Asked, result: pb.FetchedBatches) -> LogTruncatedError:
        topic, partition = asked.state.name
        offset = asked.buffer.epochs.divergence(result.last_epoch, result.truncation_offset)
        error = LogTruncatedError(
            f"Topic {topic!r} partition {partition} has lost the records that were read from offset {offset} on, as "
            f"after a forced election, and others may have taken their offsets. Seek to {offset} to read those, or "
            "move the group there with `skidway group seek`.",
            code=Code.LOG_TRUNCATED.name,
        )
        error.topic, error.partition, error.offset = topic, partition, offset
        return error

    def _handle_refusal(self, asked: _Asked, result: pb.FetchedBatches, fault: Fault) -> list[Chunk] | SkidwayError:
        state, buffer, offset = asked
        topic, partition = state.name
        where, start = f"topic {topic!r} partition {partition}", result.log_start_offset
        if fault.code is Code.LOG_TRUNCATED:
            return self._truncated(asked, result)
        if fault.code is not Code.OFFSET_OUT_OF_RANGE:
            return from_fault(fault, f"Cannot read {where} at offset {offset}: {fault}")
        if offset >= start:
            return OffsetOutOfRangeError(
                f"Offset {offset} is beyond the end of {where}, which is {result.high_watermark}. Either the offset is "
                "wrong or the log has lost records. Seek, or move the group with `skidway group seek`.",
                code=fault.code.name,
            )
        if buffer.floating:
            state.origin = start
        elif not self._settings.skip_deleted:
            error = RecordsDeletedError(
                f"{start - offset} records of {where} (offsets {offset} to {start - 1}) were deleted before they were "
                f"read. Seek to {start}, or pass skip_deleted=True, to go on without them.",
                code=fault.code.name,
            )
            error.topic, error.partition, error.offset, error.missing = topic, partition, offset, start - offset
            return error
        elif buffer is state.buffer:
            io_thread.warn(
                "skipped deleted records", topic=topic, partition=partition, offset=offset, missing=start - offset
            )
        return [Chunk(b"", start)]

    def _retry_later(self, state: PartitionState, fault: Fault) -> None:
        now = monotonic()
        state.retry_at = now + min(_TICK, RETRY_PAUSE / 2 + (now - (state.failing_since or now)) / 10)
        self._note_trouble(state, fault.message.rstrip("."), now)

    def _note_trouble(self, state: PartitionState, trouble: str, now: float) -> None:
        state.failing_since, state.trouble = state.failing_since or now, trouble

    def _report_if_stuck(self, state: PartitionState, now: float) -> None:
        if state.failing_since is not None and now - state.failing_since >= self._settings.timeout:
            topic, partition = state.name
            report_stall(
                self._settings,
                self._subscription,
                self._cluster,
                f"read topic {topic!r} partition {partition}",
                state.trouble,
            )
            for other in self._subscription.all():  # One report covers them all.
                other.failing_since = None


def report_stall(settings: Settings, subscription: Subscription, cluster: Cluster, what: str, trouble: str) -> None:
    """A consumer that is to finish raises. One that runs for ever says so and waits for the cluster to return."""
    causes = "; ".join(dict.fromkeys(filter(None, [trouble, *cluster.trouble().split("; ")])))
    if settings.to_end:
        subscription.fail(UnavailableError(f"Could not {what} for {settings.timeout:g} s ({causes})."))
    else:
        io_thread.warn(f"cannot {what}; still trying", cause=causes)


def split(batches: Bytes, offset: int, epochs: list[tuple[int, int]] | None = None) -> list[Chunk]:
    """Cuts a reply into chunks. A compressed batch ends its chunk, since nothing says how far it expands.

    Each leader epoch that begins in them is added to `epochs`, with its first offset.
    """
    chunks: list[Chunk] = []
    start = next_offset = 0
    for position, header in iter_batches(batches):
        end, next_offset = position + header.size, header.next_offset
        if next_offset <= offset:
            start = end
            continue
        if epochs is not None and (not epochs or header.leader_epoch != epochs[-1][0]):
            epochs.append((header.leader_epoch, header.base_offset))
        if end - start >= _CHUNK_BYTES or header.attributes & CODEC_MASK:
            chunks.append(Chunk(bytes(batches[start:end]), next_offset))
            start = end
    if start < len(batches):
        chunks.append(Chunk(bytes(batches[start:]), next_offset))
    return chunks
