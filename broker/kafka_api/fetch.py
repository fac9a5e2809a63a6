"""Fetch. Batches go out as they are stored; fetch sessions are declined, so every request names all its partitions."""

from __future__ import annotations

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.offsets import check_epoch
from skidway.broker.kafka_api.session import Session
from skidway.broker.node.partitions import Fetched, Patience, Position
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.errors import Code, Fault

_FIRST_WITH_STORAGE_ERROR = 6


async def fetch(session: Session, request: Request) -> Struct:
    body = request.body
    session.advertised.was_reached = True
    if body.session_epoch > 0:
        return Struct(error_code=Error.FETCH_SESSION_ID_NOT_FOUND, responses=[])
    topics: list[Struct] = []
    positions: list[Position] = []
    pending: list[Struct] = []
    wait = 0.0 if session.gone else body.max_wait_ms / 1000
    for topic in body.topics:
        topics.append(Struct(topic=topic.topic, partitions=[]))
        for asked in topic.partitions:
            result = Struct(partition_index=asked.partition)
            topics[-1].partitions.append(result)
            try:
                session.require(Action.READ, Resource.TOPIC, topic.topic)
                topic_id = check_epoch(session, topic.topic, asked.partition, asked.current_leader_epoch).id
            except Fault as fault:
                _fill(result, Fetched(fault=fault), request.version)
                wait = 0.0
                continue
            room = max(asked.partition_max_bytes, 0)
            positions.append(Position(topic.topic, asked.partition, asked.fetch_offset, room, topic_id))
            pending.append(result)

    session.patience = Patience(session.deadline(wait if body.min_bytes > 0 else 0.0))
    try:
        found = await session.node.partitions.fetch(positions, body.min_bytes, max(body.max_bytes, 0), session.patience)
    finally:
        session.patience = None
    for result, position, fetched in zip(pending, positions, found, strict=True):
        denial = session.denial(Action.READ, Resource.TOPIC, position.topic) if fetched.batches else None
        _fill(result, Fetched(fault=denial) if denial else fetched, request.version)  # Revoked during the wait.
    return Struct(error_code=Error.NONE, responses=topics)


def _fill(result: Struct, fetched: Fetched, version: int) -> None:
    fault = fetched.fault
    result.records, result.error_code = fetched.batches, error_of(fault)
    if fault is None:
        result.high_watermark, result.log_start_offset = fetched.high_watermark, fetched.log_start_offset
        return
    result.high_watermark = result.log_start_offset = -1
    # Consumers give up on a code that they do not expect here, and these two pass.
    if fault.code is Code.LIMIT_EXCEEDED or (fault.code is Code.STORAGE_FAILED and version < _FIRST_WITH_STORAGE_ERROR):
        result.error_code = Error.NOT_LEADER_OR_FOLLOWER
