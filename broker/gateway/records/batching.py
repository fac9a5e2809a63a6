"""Does a producer's work for the unary `Produce`: chooses a partition for each record, and builds the batches."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict, deque
from dataclasses import dataclass

from skidway.broker.node.repeats import FIRST_UNARY_PRODUCER_ID
from skidway.coordinator.metadata.image import Topic
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import HEADER_BYTES, TRANSACTIONAL, BatchHeader, assemble
from skidway.wire.errors import Code, Fault
from skidway.wire.partitioner import partition_for_key
from skidway.wire.records import encode_record

_BATCHES_REMEMBERED = 5
_SEQUENCES_PER_REQUEST = 8
_EPOCH_BITS = 15

MAX_TRANSACTION_SEQUENCE = 2**31 // _SEQUENCES_PER_REQUEST - 1


@dataclass(slots=True)
class BuiltBatch:
    """One batch, and which of the request's records are in it."""

    partition: int
    indexes: list[int]
    data: bytes


def is_repeatable(request: pb.ProduceRequest) -> bool:
    return bool(request.producer_id) or request.HasField("transaction")


def build_batches(topic: Topic, request: pb.ProduceRequest, turn: int, now_ms: int) -> dict[int, deque[BuiltBatch]]:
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
) -> deque[BuiltBatch]:
    limit = topic.config.max_message_bytes
    producer_id, epoch = _producer(request)
    batches: deque[BuiltBatch] = deque()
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
        attributes, sequence, count = 0, done if request.producer_id else -1, len(encoded)
        if request.HasField("transaction"):  # Its epoch is fixed, so each request gets sequences of its own instead.
            number = len(batches) % _SEQUENCES_PER_REQUEST
            attributes, sequence = TRANSACTIONAL, request.sequence * _SEQUENCES_PER_REQUEST + number
        header = BatchHeader(0, 0, -1, attributes, count - 1, base, latest, producer_id, epoch, sequence, count)
        sealed = assemble(header, b"".join(encoded))
        batches.append(BuiltBatch(partition, indexes[done : done + len(encoded)], sealed))
        done += len(encoded)
    if is_repeatable(request) and len(batches) > _BATCHES_REMEMBERED:
        raise Fault(
            Code.LIMIT_EXCEEDED,
            f"with a producer_id or a transaction a request may hold {_BATCHES_REMEMBERED} batches of {limit} bytes "
            f"for one partition, and this needs {len(batches)}: send fewer records at a time",
        )
    return batches


def _producer(request: pb.ProduceRequest) -> tuple[int, int]:
    """Each request is a producer epoch of its own, whose sequences start at 0 in every partition.

    So the caller need not count records by partition. The sequence's high bits, for which the epoch has no room, go
    into the id, whose bit 62 keeps it apart from those that the controller hands out.
    """
    if request.HasField("transaction"):
        return request.transaction.producer_id, request.transaction.epoch
    if not request.producer_id:
        return -1, -1
    digest = hashlib.sha256(f"{request.sequence >> _EPOCH_BITS}:{request.producer_id}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 2 | FIRST_UNARY_PRODUCER_ID, request.sequence & (1 << _EPOCH_BITS) - 1
