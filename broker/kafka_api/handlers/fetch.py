"""Fetch. Batches go out as they are stored. In a session, a partition with nothing new is left out of the reply."""

from __future__ import annotations

from skidway.broker.kafka_api.addresses import LeaderHints
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, unknown_topic_id
from skidway.broker.kafka_api.fetch_sessions import FIRST_WITH_IDS, Wanted
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import FetchDeadline, Fetched, Pacer, Position
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.fetch import (
    AbortedTransaction,
    EpochEndOffset,
    FetchableTopicResponse,
    FetchPartition,
    FetchRequest,
    FetchResponse,
    LeaderIdAndEpoch,
    NodeEndpoint,
    PartitionData,
)

_READ_COMMITTED = 1
_FIRST_WITH_BATCHES = 4
_FIRST_WITH_STORAGE_ERROR = 6
_FIRST_WITH_HINTS = 16


async def handle(session: Session, request: Request[FetchRequest]) -> FetchResponse:
    body, version = request.body, request.version
    session.advertised.was_reached = True
    try:
        partitions = await session.fetch_session.apply(body, version)
    except Refusal as refusal:
        return FetchResponse(error_code=refusal.error)

    pacer, committed = Pacer(), body.isolation_level == _READ_COMMITTED
    positions: list[Position] = []
    epochs: list[int] = []
    refusals: dict[int, Fault] = {}
    divergences: dict[int, EpochEndOffset] = {}
    for index, wanted in enumerate(partitions):
        asked = wanted.asked
        try:
            name, offset = _name_of(session, wanted, version), asked.fetch_offset
            if asked.last_fetched_epoch >= 0 and (divergence := _divergence(session, name, asked)):
                divergences[index], offset = divergence, divergence.end_offset
        except Refusal as refusal:
            refusals[index] = refusal
        else:
            topic_id = wanted.topic_id.hex() if version >= FIRST_WITH_IDS else ""
            max_bytes = max(asked.partition_max_bytes, 0)
            positions.append(Position(name, asked.partition, offset, max_bytes, topic_id, None, committed, True))
            epochs.append(asked.current_leader_epoch)
        if pacer.spend():
            await pacer.give_way()

    may_wait = body.min_bytes > 0 and not (session.gone or refusals or divergences)
    session.fetch_deadline = FetchDeadline(session.deadline(body.max_wait_ms / 1000 if may_wait else 0.0))
    try:
        found = await session.operations.records.fetch_batches(
            session.caller,
            positions,
            body.min_bytes,
            max(body.max_bytes, 0),
            session.fetch_deadline,
            leader_only=True,
            leader_epochs=epochs,
        )
    finally:
        session.fetch_deadline = None

    reply, results = _Reply(session, version), zip(positions, found, strict=True)
    for index, wanted in enumerate(partitions):
        if index in refusals:
            reply.add_failure(wanted, wanted.topic, refusals[index])
        else:
            position, fetched = next(results)
            if fetched.fault is None:
                reply.add(wanted, fetched, divergences.get(index))
            else:
                reply.add_failure(wanted, position.topic, fetched.fault)
        if pacer.spend():
            await pacer.give_way()
    return reply.finish()


def _name_of(session: Session, wanted: Wanted, version: int) -> str:
    if version < _FIRST_WITH_BATCHES:
        raise Refusal(Error.UNSUPPORTED_VERSION, "record formats before Kafka 0.11 are not supported")
    name = wanted.topic if version < FIRST_WITH_IDS else session.topic_name(wanted.topic_id)
    if name is None:
        raise unknown_topic_id(wanted.topic_id)
    return name


def _divergence(session: Session, name: str, asked: FetchPartition) -> EpochEndOffset | None:
    """Where the log parts from what the client has read, if it does."""
    try:
        epoch, end = session.operations.records.end_of_epoch(
            session.caller, name, asked.partition, asked.last_fetched_epoch, asked.current_leader_epoch
        )
    except Fault:  # The read meets the same fault, and reports it.
        return None
    if epoch < 0:
        raise Refusal(Error.OFFSET_OUT_OF_RANGE, f"the log has not reached leader epoch {asked.last_fetched_epoch}")
    return EpochEndOffset(epoch, end) if epoch < asked.last_fetched_epoch or end < asked.fetch_offset else None


class _Reply:
    def __init__(self, session: Session, version: int) -> None:
        self._fetch_session = session.fetch_session
        self._version = version
        self._hints = LeaderHints(session)
        self._topics: list[FetchableTopicResponse] = []

    def add(self, wanted: Wanted, fetched: Fetched, divergence: EpochEndOffset | None) -> None:
        bounds = fetched.high_watermark, fetched.last_stable_offset, fetched.log_start_offset
        batches = b"" if divergence else fetched.batches
        if batches:
            self._fetch_session.move_to_end(wanted)
        elif bounds == wanted.reported and divergence is None:
            return
        wanted.reported = bounds
        result = PartitionData(wanted.asked.partition, 0, *bounds, divergence, records=batches)
        if batches and fetched.aborted:
            result.aborted_transactions = [AbortedTransaction(a.producer_id, a.first_offset) for a in fetched.aborted]
        self._append(wanted, result)

    def add_failure(self, wanted: Wanted, name: str, fault: Fault) -> None:
        wanted.reported = None
        result = PartitionData(wanted.asked.partition, self._error_of(fault), high_watermark=-1, records=b"")
        if self._version >= _FIRST_WITH_HINTS and (
            leader := self._hints.leader(name, result.partition_index, result.error_code)
        ):
            result.current_leader = LeaderIdAndEpoch(*leader)
        self._append(wanted, result)

    def finish(self) -> FetchResponse:
        endpoints = [NodeEndpoint(*endpoint) for endpoint in self._hints.endpoints.values()]
        return FetchResponse(0, Error.NONE, self._fetch_session.id, self._topics, endpoints)

    def _append(self, wanted: Wanted, result: PartitionData) -> None:
        topics = self._topics
        if topics and topics[-1].topic == wanted.topic and topics[-1].topic_id == wanted.topic_id:
            topics[-1].partitions.append(result)
        else:
            topics.append(FetchableTopicResponse(wanted.topic, wanted.topic_id, [result]))

    def _error_of(self, fault: Fault) -> Error:
        if fault.code is Code.UNKNOWN_TOPIC and self._version >= FIRST_WITH_IDS:
            return Error.UNKNOWN_TOPIC_ID
        # Consumers give up on a code that they do not expect here, and these two pass.
        is_too_new = fault.code is Code.STORAGE_FAILED and self._version < _FIRST_WITH_STORAGE_ERROR
        return Error.NOT_LEADER_OR_FOLLOWER if is_too_new or fault.code is Code.LIMIT_EXCEEDED else error_of(fault)
