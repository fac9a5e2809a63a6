"""Produce and InitProducerId."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import DelayedReply, Session
from skidway.broker.operations import Acks, Batch, Denied
from skidway.wire.batch import CHECKED_FROM, CODEC_MASK, HEADER_BYTES, LENGTH_PREFIX_BYTES
from skidway.wire.compression import Codec
from skidway.wire.errors import Fault

NO_TRANSACTIONS = "Skidway does not support transactions: remove transactional.id, and use enable.idempotence=true"

_ACKS = {acks.value: acks for acks in Acks}
_LENGTH = slice(8, LENGTH_PREFIX_BYTES)
_FIRST_WITH_BATCHES = 3
_FIRST_WITH_ZSTD = 7


async def produce(session: Session, request: Request) -> DelayedReply | None:
    body, records = request.body, session.operations.records
    deadline = session.deadline(body.timeout_ms / 1000)
    session.advertised.was_reached = True
    batches: list[Batch] = []
    topics: list[Struct] = []
    results: list[Struct] = []
    for topic in body.topic_data:
        topics.append(Struct(name=topic.name, partition_responses=[]))
        for sent in topic.partition_data:
            batches.append(Batch(topic.name, sent.index, sent.records or b""))
            results.append(Struct(index=sent.index, log_append_time_ms=-1, log_start_offset=-1, record_errors=[]))
            topics[-1].partition_responses.append(results[-1])
    acks = _ACKS.get(body.acks, Acks.ALL)  # `_refusal` turns every batch away if the value is not known.
    writes = await records.produce_batches(
        session.caller, batches, acks, deadline, leader_only=True, objection=partial(_refusal, request)
    )

    if body.acks == 0:
        for write in writes:
            if write.fault is not None:  # Losing the connection is all that makes this client look at the metadata.
                raise Hangup(f"its write with acks=0 failed: {write.fault}")
        return None

    for batch, write, result in zip(batches, writes, results, strict=True):
        if write.fault is None:
            with suppress(Fault):  # The leader may have changed while a later batch was being checked.
                result.log_start_offset = records.log_start_offset(session.caller, batch.topic, batch.partition)

    def reply() -> Struct:
        for result, write in zip(results, writes, strict=True):
            result.error_code, result.error_message = error_of(write.fault), message_of(write.fault)
            result.base_offset = write.base_offset if write.fault is None else -1
        return Struct(responses=topics)

    request.body = None  # The batches are in the log, and need not be held while the reply waits.
    return DelayedReply(writes, deadline, reply)


def _refusal(request: Request, batch: bytes) -> Refusal | None:
    if request.version < _FIRST_WITH_BATCHES:
        return Refusal(Error.UNSUPPORTED_VERSION, "record formats before Kafka 0.11 are not supported: upgrade")
    if request.body.acks not in _ACKS:
        return Refusal(Error.INVALID_REQUIRED_ACKS, f"acks is {request.body.acks}: use 0, 1 or -1")
    if len(batch) < max(HEADER_BYTES, LENGTH_PREFIX_BYTES + int.from_bytes(batch[_LENGTH])):
        return Refusal(Error.INVALID_RECORD, f"these {len(batch)} bytes hold no whole record batch: send exactly one")
    if request.version < _FIRST_WITH_ZSTD and batch[CHECKED_FROM + 1] & CODEC_MASK == Codec.ZSTD:
        return Refusal(Error.UNSUPPORTED_COMPRESSION_TYPE, "zstd needs version 7 of Produce: upgrade the client")
    return None


async def init_producer_id(session: Session, request: Request) -> Struct:
    if request.body.transactional_id is not None:
        return Struct(error_code=transactions_error(session), producer_id=-1, producer_epoch=-1)
    try:
        producer_id = await session.operations.records.create_producer_id(session.caller, session.deadline())
        return Struct(producer_id=producer_id, producer_epoch=0)
    except Denied:  # Kafka's code, though write on any topic would do there too.
        return Struct(error_code=Error.CLUSTER_AUTHORIZATION_FAILED, producer_id=-1, producer_epoch=-1)
    except Fault:
        return Struct(error_code=Error.COORDINATOR_LOAD_IN_PROGRESS, producer_id=-1, producer_epoch=-1)


def transactions_error(session: Session) -> Error:
    """librdkafka asks for a coordinator again until it times out, whatever it is told, unless it is denied access."""
    return Error.TRANSACTIONAL_ID_AUTHORIZATION_FAILED if session.is_librdkafka else Error.UNSUPPORTED_VERSION
