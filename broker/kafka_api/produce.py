"""Produce and InitProducerId."""

from __future__ import annotations

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Later, Session
from skidway.broker.node.writes import Acks, Write
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.batch import CHECKED_FROM, CODEC_MASK, HEADER_BYTES, LENGTH_PREFIX_BYTES
from skidway.wire.compression import Codec
from skidway.wire.errors import Fault

NO_TRANSACTIONS = "Skidway does not support transactions: remove transactional.id, and use enable.idempotence=true"

_ACKS = {acks.value: acks for acks in Acks}
_LENGTH = slice(8, LENGTH_PREFIX_BYTES)
_FIRST_WITH_BATCHES = 3
_FIRST_WITH_ZSTD = 7


async def produce(session: Session, request: Request) -> Later | None:
    body, partitions = request.body, session.node.partitions
    deadline = session.deadline(body.timeout_ms / 1000)
    session.advertised.was_reached = True
    writes: list[Write] = []
    topics: list[Struct] = []
    results: list[Struct] = []
    for topic in body.topic_data:
        topics.append(Struct(name=topic.name, partition_responses=[]))
        denial = session.denial(Action.WRITE, Resource.TOPIC, topic.name)
        for sent in topic.partition_data:
            result = Struct(index=sent.index, log_append_time_ms=-1, log_start_offset=-1, record_errors=[])
            if (refusal := denial or _refusal(request, sent.records or b"")) is not None:
                write = Write.refused(refusal)
            else:
                write = await partitions.produce(topic.name, sent.index, sent.records, _ACKS[body.acks])
            if write.fault is None:
                result.log_start_offset = partitions.leader(topic.name, sent.index).log.start_offset
            writes.append(write)
            results.append(result)
            topics[-1].partition_responses.append(result)

    if body.acks == 0:
        for write in writes:
            if write.fault is not None:  # Losing the connection is all that makes this client look at the metadata.
                raise Hangup(f"its write with acks=0 failed: {write.fault}")
        return None

    def reply() -> Struct:
        for result, write in zip(results, writes, strict=True):
            result.error_code, result.error_message = error_of(write.fault), message_of(write.fault)
            result.base_offset = write.base_offset if write.fault is None else -1
        return Struct(responses=topics)

    request.body = None  # The batches are in the log, and need not be held while the reply waits.
    return Later(writes, deadline, reply)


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
    if session.denial(Action.WRITE, Resource.TOPIC, None):  # Kafka's code, though any topic would do there too.
        return Struct(error_code=Error.CLUSTER_AUTHORIZATION_FAILED, producer_id=-1, producer_epoch=-1)
    try:
        return Struct(producer_id=await session.node.admin.new_producer_id(session.deadline()), producer_epoch=0)
    except Fault:
        return Struct(error_code=Error.COORDINATOR_LOAD_IN_PROGRESS, producer_id=-1, producer_epoch=-1)


def transactions_error(session: Session) -> Error:
    """librdkafka asks for a coordinator again until it times out, whatever it is told, unless it is denied access."""
    return Error.TRANSACTIONAL_ID_AUTHORIZATION_FAILED if session.is_librdkafka else Error.UNSUPPORTED_VERSION
