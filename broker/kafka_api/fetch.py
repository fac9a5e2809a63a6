"""Fetch. Batches go out as they are stored; fetch sessions are declined, so every request names all its partitions."""

from __future__ import annotations

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Fetched, Patience, Position
from skidway.wire.errors import Code

_FIRST_WITH_STORAGE_ERROR = 6


async def fetch(session: Session, request: Request) -> Struct:
    body = request.body
    session.advertised.was_reached = True
    if body.session_epoch > 0:
        return Struct(error_code=Error.FETCH_SESSION_ID_NOT_FOUND, responses=[])
    topics: list[Struct] = []
    results: list[Struct] = []
    positions: list[Position] = []
    epochs: list[int] = []
    for topic in body.topics:
        topics.append(
            Struct(topic=topic.topic, partitions=[Struct(partition_index=p.partition) for p in topic.partitions])
        )
        results += topics[-1].partitions
        for asked in topic.partitions:
            positions.append(
                Position(topic.topic, asked.partition, asked.fetch_offset, max(asked.partition_max_bytes, 0))
            )
            epochs.append(asked.current_leader_epoch)

    wait = body.max_wait_ms / 1000 if body.min_bytes > 0 and not session.gone else 0.0
    deadline = session.fetch_deadline = Patience(session.deadline(wait))
    try:
        found = await session.operations.records.fetch_batches(
            session.caller,
            positions,
            body.min_bytes,
            max(body.max_bytes, 0),
            deadline,
            leader_only=True,
            leader_epochs=epochs,
        )
    finally:
        session.fetch_deadline = None
    for result, fetched in zip(results, found, strict=True):
        _fill(result, fetched, request.version)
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
