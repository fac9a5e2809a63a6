"""Between the node's values and the public messages, which also carry what one broker forwards to another."""

from __future__ import annotations

from collections.abc import Iterable

from skidway.broker.node.pacing import Pacer
from skidway.broker.node.partitions import Fetched, Offsets, Position
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.truncation import LogTruncated
from skidway.broker.node.writes import Acks
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import errors_pb2
from skidway.wire.batch import Bytes
from skidway.wire.errors import Code, Fault
from skidway.wire.fields import delimited, tag

_BYPASS_BYTES = 64 * 1024
_RESULTS = tag(pb.FetchStreamResponse.RESULTS_FIELD_NUMBER)
_BATCHES = tag(pb.FetchedBatches.BATCHES_FIELD_NUMBER)
_ACKS = {pb.ACKS_UNSPECIFIED: Acks.ALL, pb.ACKS_ALL: Acks.ALL, pb.ACKS_LEADER: Acks.LEADER, pb.ACKS_NONE: Acks.NONE}
_ACKS_MESSAGES = {acks: number for number, acks in _ACKS.items()}


def acks_from(number: pb.Acks.ValueType) -> Acks:
    if number not in _ACKS:
        raise Fault(Code.INVALID_ARGUMENT, f"acks is {number}: use ACKS_ALL, ACKS_LEADER or ACKS_NONE")
    return _ACKS[number]


def acks_message(acks: Acks) -> pb.Acks.ValueType:
    return _ACKS_MESSAGES[acks]


def is_committed(isolation: pb.Isolation.ValueType) -> bool:
    if isolation not in (pb.ISOLATION_UNSPECIFIED, pb.ISOLATION_COMMITTED, pb.ISOLATION_UNCOMMITTED):
        raise Fault(
            Code.INVALID_ARGUMENT, f"isolation is {isolation}: use ISOLATION_COMMITTED or ISOLATION_UNCOMMITTED"
        )
    return isolation != pb.ISOLATION_UNCOMMITTED


def isolation_message(committed: bool) -> pb.Isolation.ValueType:
    return pb.ISOLATION_UNSPECIFIED if committed else pb.ISOLATION_UNCOMMITTED


def claim_from(request: pb.ProduceStreamRequest) -> TransactionClaim | None:
    if not request.transactional_id:
        return None
    return TransactionClaim(request.transactional_id, sequence_gaps=request.sequence_gaps)


def error_message(fault: Fault | None) -> errors_pb2.Error | None:
    return None if fault is None else fault.to_proto()


def position_message(position: Position) -> pb.FetchPosition:
    return pb.FetchPosition(
        topic=position.topic,
        partition=position.partition,
        offset=position.offset,
        topic_id=position.topic_id,
        last_epoch=position.last_epoch,
    )


def position_from(message: pb.FetchPosition, max_bytes: int, committed: bool = True) -> Position:
    last_epoch = message.last_epoch if message.HasField("last_epoch") else None
    return Position(
        message.topic, message.partition, message.offset, max_bytes, message.topic_id, last_epoch, committed
    )


def add_fetched(response: pb.FetchStreamResponse, fetched: Fetched, *, with_batches: bool = True) -> None:
    """In place, because appending a message would copy its batches once more."""
    result = response.results.add(
        batches=fetched.batches if with_batches else None,
        high_watermark=fetched.high_watermark,
        log_start_offset=fetched.log_start_offset,
        error=error_message(fetched.fault),
        last_epoch=fetched.last_epoch,
    )
    if isinstance(fetched.fault, LogTruncated):
        result.last_epoch, result.truncation_offset = fetched.fault.epoch, fetched.fault.offset


async def encode_fetched(request_id: int, results: Iterable[Fetched]) -> bytes:
    """A `FetchStreamResponse`. Large batches bypass the library, which would keep two more copies while it is sent."""
    pieces: list[Bytes] = []
    response, pacer = pb.FetchStreamResponse(request_id=request_id), Pacer()
    for fetched in results:
        if pacer.spend():
            await pacer.give_way()
        if len(fetched.batches) < _BYPASS_BYTES:
            add_fetched(response, fetched)
            continue
        rest = pb.FetchStreamResponse()
        add_fetched(rest, fetched, with_batches=False)
        result = [*delimited(_BATCHES, [fetched.batches]), rest.results[0].SerializeToString()]
        pieces += [response.SerializeToString(), *delimited(_RESULTS, result)]
        response.Clear()
    return b"".join([*pieces, response.SerializeToString()])


def fetched_from(message: pb.FetchedBatches) -> Fetched:
    fault = Fault.from_proto(message.error) if message.HasField("error") else None
    last_epoch = message.last_epoch if message.HasField("last_epoch") else None
    if fault is not None and fault.code is Code.LOG_TRUNCATED:
        fault, last_epoch = LogTruncated(fault.message, message.last_epoch, message.truncation_offset), None
    return Fetched(message.batches, message.high_watermark, message.log_start_offset, fault, last_epoch)


def offsets_message(offsets: Offsets) -> pb.PartitionOffsets:
    offset, timestamp_ms = offsets.found or (None, 0)
    return pb.PartitionOffsets(
        log_start_offset=offsets.log_start_offset,
        high_watermark=offsets.high_watermark,
        log_end_offset=offsets.log_end_offset,
        size_bytes=offsets.size_bytes,
        offset=offset,
        timestamp_ms=timestamp_ms,
        error=error_message(offsets.fault),
        follower_end_offsets=offsets.follower_ends,
        mirror=offsets.mirror,
    )


def offsets_from(message: pb.PartitionOffsets) -> Offsets:
    return Offsets(
        message.log_start_offset,
        message.high_watermark,
        message.log_end_offset,
        message.size_bytes,
        (message.offset, message.timestamp_ms) if message.HasField("offset") else None,
        Fault.from_proto(message.error) if message.HasField("error") else None,
        dict(message.follower_end_offsets),
        message.mirror if message.HasField("mirror") else None,
    )
