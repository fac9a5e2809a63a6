"""The unary `Produce`: the broker does a producer's work, choosing partitions and building batches."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
from collections import defaultdict, deque
from dataclasses import dataclass

from skidway.broker.grpc_api import convert
from skidway.broker.grpc_api.router import Batch, Router
from skidway.broker.node.node import Node
from skidway.broker.node.writes import Acks, settle
from skidway.coordinator.metadata.image import Topic
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import HEADER_BYTES, seal_batch
from skidway.wire.errors import Code, Fault
from skidway.wire.partitioner import partition_for_key
from skidway.wire.records import encode_record

MAX_RECORDS = 100_000

RETRY_CODES = (Code.NOT_LEADER, Code.NO_LEADER, Code.UNAVAILABLE)
"""These mean that nothing was done, and pass as soon as a leader is elected."""
RETRY_SECONDS = 0.05

_BATCHES_REMEMBERED = 5
_BUILD_INLINE_RECORDS = 2000
_EPOCH_BITS = 15


@dataclass(slots=True)
class _Piece:
    """One batch, and which of the request's records are in it."""

    partition: int
    indexes: list[int]
    data: bytes


class PlainProducer:
    def __init__(self, node: Node, router: Router) -> None:
        self._node = node
        self._router = router
        self._turn = 0

    async def produce(self, request: pb.ProduceRequest, deadline: float) -> pb.ProduceResponse:
        acks = convert.acks_from(request.acks)
        _check(request, acks)
        topic = await self._node.admin.find_topic(request.topic, deadline, auto_create=True)
        count, env = len(request.records), self._node.env
        # A repeat must choose the same partitions, on whichever broker it arrives.
        turn = request.sequence if request.producer_id else self._turn
        self._turn += count

        def build() -> dict[int, deque[_Piece]]:
            return _build(topic, request, turn, env.wall_ms())

        queues = build() if count <= _BUILD_INLINE_RECORDS else await env.offload(build)
        response = pb.ProduceResponse(results=itertools.repeat(pb.ProduceResult(), count))
        faults: list[Fault | None] = []

        def record(piece: _Piece, base_offset: int, fault: Fault | None) -> None:
            faults.append(fault)
            error = convert.error_message(fault)
            for offset, index in enumerate(piece.indexes, base_offset):
                result = response.results[index]
                result.partition = piece.partition
                if error is not None:
                    result.error.CopyFrom(error)
                elif acks is not Acks.NONE:
                    result.offset = offset

        # One batch of each partition at a time, so that a failure never leaves a hole before later records.
        while pieces := [queue[0] for queue in queues.values() if queue]:
            writes = await self._router.produce(
                [Batch(topic.name, p.partition, p.data) for p in pieces], acks, deadline
            )
            await settle(writes, deadline)
            retrying = False
            for piece, write in zip(pieces, writes, strict=True):
                queue, fault = queues[piece.partition], write.fault
                if fault is not None and fault.code in RETRY_CODES and env.now() + 2 * RETRY_SECONDS < deadline:
                    retrying = True
                    continue
                record(queue.popleft(), write.base_offset, fault)
                while fault is not None and queue:
                    record(queue.popleft(), -1, _skipped(fault))
            if retrying:
                await asyncio.sleep(RETRY_SECONDS)
        first = faults[0]
        if first is not None and all(fault is not None and fault.code is first.code for fault in faults):
            raise first
        return response


def _skipped(cause: Fault) -> Fault:
    if not cause.code.outcome_unknown:
        return cause
    return Fault(Code.UNAVAILABLE, f"not written, as an earlier record for the partition failed: {cause}")


def _check(request: pb.ProduceRequest, acks: Acks) -> None:
    if not request.records:
        raise Fault(Code.INVALID_ARGUMENT, "the request has no records: send at least one in `records`")
    if len(request.records) > MAX_RECORDS:
        raise Fault(Code.LIMIT_EXCEEDED, f"the request has {len(request.records)} records: send at most {MAX_RECORDS}")
    if request.sequence < 0 or (request.sequence and not request.producer_id):
        raise Fault(Code.INVALID_ARGUMENT, "sequence must be 0 or more, and goes with a producer_id")
    if request.producer_id and acks is not Acks.ALL:
        raise Fault(Code.INVALID_ARGUMENT, "producer_id makes retries safe only with ACKS_ALL: drop one or the other")


def _build(topic: Topic, request: pb.ProduceRequest, turn: int, now_ms: int) -> dict[int, deque[_Piece]]:
    """Raises, before anything is written, for a record that no batch could hold."""
    count = len(topic.partitions)
    routed: dict[int, list[int]] = defaultdict(list)
    turns = itertools.count(turn)
    for index, record in enumerate(request.records):
        has_key = record.HasField("key")
        if topic.config.compacts and not has_key:
            raise Fault(Code.INVALID_RECORD, f"record {index} has no key, and topic {topic.name!r} is compacted by key")
        if not 0 <= record.timestamp_ms < 2**62:
            raise Fault(
                Code.INVALID_TIMESTAMP, f"record {index} has timestamp {record.timestamp_ms}: use ms since 1970"
            )
        if record.HasField("partition"):
            partition = topic.partition(record.partition).index
        else:
            partition = partition_for_key(record.key, count) if has_key else next(turns) % count
        routed[partition].append(index)
    return {partition: _batches(topic, request, partition, indexes, now_ms) for partition, indexes in routed.items()}


def _batches(
    topic: Topic, request: pb.ProduceRequest, partition: int, indexes: list[int], now_ms: int
) -> deque[_Piece]:
    limit = topic.config.max_message_bytes
    producer_id, epoch = _producer(request)
    pieces: deque[_Piece] = deque()
    done = 0
    while done < len(indexes):
        encoded: list[bytes] = []
        size, base, latest = HEADER_BYTES, -1, -1
        for index in itertools.islice(indexes, done, None):
            record = request.records[index]
            timestamp = record.timestamp_ms if record.HasField("timestamp_ms") else now_ms
            base = timestamp if base < 0 else base
            data = encode_record(
                len(encoded),
                timestamp - base,
                record.key if record.HasField("key") else None,
                record.value if record.HasField("value") else None,
                [(h.name, h.value if h.HasField("value") else None) for h in record.headers],
            )
            if size + len(data) > limit:
                if encoded:
                    break
                raise Fault(
                    Code.RECORD_TOO_LARGE,
                    f"record {index} takes {size + len(data)} bytes and topic {topic.name!r} allows {limit}: "
                    "send less, or raise its max.message.bytes",
                )
            encoded.append(data)
            size, latest = size + len(data), max(latest, timestamp)
        sequence = done if request.producer_id else -1
        batch = seal_batch(
            b"".join(encoded),
            len(encoded),
            base,
            latest,
            producer_id=producer_id,
            producer_epoch=epoch,
            base_sequence=sequence,
        )
        pieces.append(_Piece(partition, indexes[done : done + len(encoded)], batch))
        done += len(encoded)
    if request.producer_id and len(pieces) > _BATCHES_REMEMBERED:
        raise Fault(
            Code.LIMIT_EXCEEDED,
            f"with a producer_id a request may hold {_BATCHES_REMEMBERED} batches of {limit} bytes for one partition, "
            f"and this needs {len(pieces)}: send fewer records at a time",
        )
    return pieces


def _producer(request: pb.ProduceRequest) -> tuple[int, int]:
    """Each request is a producer epoch of its own, whose sequences start at 0 in every partition.

    So the caller need not count records by partition. The sequence's high bits, for which the epoch has no room, go
    into the id, whose bit 62 keeps it apart from those that the controller hands out.
    """
    if not request.producer_id:
        return -1, -1
    digest = hashlib.sha256(f"{request.sequence >> _EPOCH_BITS}:{request.producer_id}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 2 | 1 << 62, request.sequence & (1 << _EPOCH_BITS) - 1
