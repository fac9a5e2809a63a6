"""Produce. Batches are appended before this returns, and answered once they are settled."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from skidway.broker.kafka_api.addresses import LeaderHints
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import DelayedReply, Session
from skidway.broker.operations import Acks, Batch, Denied, Pacer, Protocol, Resource, TransactionClaim, Write
from skidway.wire.batch import CHECKED_FROM, CODEC_MASK, HEADER_BYTES, LENGTH_PREFIX_BYTES
from skidway.wire.compression import Codec
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.produce import (
    BatchIndexAndErrorMessage,
    LeaderIdAndEpoch,
    NodeEndpoint,
    PartitionProduceResponse,
    ProduceRequest,
    ProduceResponse,
    TopicProduceResponse,
)

_ACKS = {acks.value: acks for acks in Acks}
_LENGTH = slice(8, LENGTH_PREFIX_BYTES)
_FIRST_WITH_BATCHES = 3
_FIRST_WITH_ZSTD = 7
_FIRST_WITH_RECORD_ERRORS = 8
_FIRST_WITH_HINTS = 10
_FIRST_WITH_ABORTABLE = 11
_FIRST_THAT_ENLISTS = 12
_FIRST_WITH_IDS = 13
_MAX_RECORD_ERRORS = 10_000


async def handle(session: Session, request: Request[ProduceRequest]) -> DelayedReply | None:
    body, version, records = request.body, request.version, session.operations.records
    deadline = session.deadline(body.timeout_ms / 1000)
    session.advertised.was_reached = True
    response, pacer = ProduceResponse(), Pacer()
    batches: list[Batch] = []
    results: list[PartitionProduceResponse] = []
    has_unknown_id = False
    for topic in body.topic_data:
        name = topic.name if version < _FIRST_WITH_IDS else session.topic_name(topic.topic_id)
        answers = [PartitionProduceResponse(sent.index, Error.NONE, -1) for sent in topic.partition_data]
        response.responses.append(TopicProduceResponse(topic.name, topic.topic_id, answers))
        if name is None:
            has_unknown_id = True
            for answer in answers:
                answer.error_code = Error.UNKNOWN_TOPIC_ID
            continue
        results += answers
        topic_id = "" if version < _FIRST_WITH_IDS else topic.topic_id.hex()
        for sent in topic.partition_data:
            # Kafka's clients keep their sequences by a topic's name, also when it is deleted and made again.
            batches.append(Batch(name, sent.index, bytes(sent.records or b""), topic_id, may_carry_on=True))
            if pacer.spend():
                await pacer.give_way()
    body.topic_data = []  # Its views would keep the whole request in memory while the reply waits.
    acks = _ACKS.get(body.acks, Acks.ALL)  # `_refusal` turns every batch away if the value is not known.
    protocol = Protocol.V2 if version >= _FIRST_THAT_ENLISTS else Protocol.V1
    claim = TransactionClaim(body.transactional_id, protocol) if body.transactional_id else None
    writes = await records.produce_batches(
        session.caller, batches, acks, deadline, leader_only=True, objection=partial(_refusal, request), claim=claim
    )

    if body.acks == 0:  # Losing the connection is all that makes such a client look at the metadata.
        if has_unknown_id:
            raise Hangup("its write with acks=0 was for a topic that is gone")
        for write in writes:
            if write.fault is not None:
                raise Hangup(f"its write with acks=0 failed: {write.fault}")
        return None

    names = [batch.topic for batch in batches]
    errors_left = _MAX_RECORD_ERRORS if version >= _FIRST_WITH_RECORD_ERRORS else 0
    for batch, write, result in zip(batches, writes, results, strict=True):
        try:
            if write.fault is None:
                result.log_start_offset = records.log_start_offset(session.caller, batch.topic, batch.partition)
            elif errors_left and write.fault.code in (Code.INVALID_RECORD, Code.INVALID_TIMESTAMP):
                bad = await records.bad_records(session.caller, batch, errors_left)
                result.record_errors = [BatchIndexAndErrorMessage(*error) for error in bad]
                errors_left -= len(bad)
        except Fault:  # The leader or the topic may have changed while a later batch was being checked.
            pass
        if pacer.spend():
            await pacer.give_way()
    return DelayedReply(writes, deadline, partial(_finish, session, version, response, names, writes, results))


def _finish(
    session: Session,
    version: int,
    response: ProduceResponse,
    names: Sequence[str],
    writes: Sequence[Write],
    results: Sequence[PartitionProduceResponse],
) -> ProduceResponse:
    hints = LeaderHints(session)
    for name, write, result in zip(names, writes, results, strict=True):
        fault = write.fault
        if fault is None:
            result.base_offset = write.base_offset
            if write.append_time_ms is not None:
                result.log_append_time_ms = write.append_time_ms
            continue
        result.error_code, result.error_message = error_of(fault), message_of(fault)
        if version >= _FIRST_WITH_ABORTABLE and fault.code in (
            Code.INVALID_TRANSACTION_STATE,
            Code.TRANSACTION_ABORTED,
        ):
            result.error_code = Error.TRANSACTION_ABORTABLE
        if version >= _FIRST_WITH_IDS and fault.code is Code.UNKNOWN_TOPIC:
            result.error_code = Error.UNKNOWN_TOPIC_ID
        if version >= _FIRST_WITH_IDS and isinstance(fault, Denied) and fault.resource is Resource.TOPIC:
            # Its own message would give the name away.
            result.error_message = "you may not write to the topic with this id: ask an administrator"
        if version >= _FIRST_WITH_HINTS and (leader := hints.leader(name, result.index, result.error_code)):
            result.current_leader = LeaderIdAndEpoch(*leader)
    response.node_endpoints = [NodeEndpoint(*endpoint) for endpoint in hints.endpoints.values()]
    return response


def _refusal(request: Request[ProduceRequest], batch: bytes) -> Refusal | None:
    if request.version < _FIRST_WITH_BATCHES:
        return Refusal(Error.UNSUPPORTED_VERSION, "record formats before Kafka 0.11 are not supported: upgrade")
    if request.body.acks not in _ACKS:
        return Refusal(Error.INVALID_REQUIRED_ACKS, f"acks is {request.body.acks}: use 0, 1 or -1")
    if len(batch) < max(HEADER_BYTES, LENGTH_PREFIX_BYTES + int.from_bytes(batch[_LENGTH])):
        return Refusal(Error.INVALID_RECORD, f"these {len(batch)} bytes hold no whole record batch: send exactly one")
    if request.version < _FIRST_WITH_ZSTD and batch[CHECKED_FROM + 1] & CODEC_MASK == Codec.ZSTD:
        return Refusal(Error.UNSUPPORTED_COMPRESSION_TYPE, "zstd needs version 7 of Produce: upgrade the client")
    return None
