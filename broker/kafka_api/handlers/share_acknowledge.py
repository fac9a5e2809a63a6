"""ShareAcknowledge: a share consumer's verdicts. The one that closes its session also gives back what it holds."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import error_of, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.share_requests import ShareRequest, partition_error
from skidway.broker.kafka_api.share_sessions import CLOSE, refuse_preview
from skidway.broker.operations import paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.share_acknowledge import (
    LeaderIdAndEpoch,
    PartitionData,
    ShareAcknowledgeRequest,
    ShareAcknowledgeResponse,
    ShareAcknowledgeTopicResponse,
)


async def handle(session: Session, request: Request[ShareAcknowledgeRequest]) -> ShareAcknowledgeResponse:
    body, share = request.body, session.share_session
    parts = [((t.topic_id, p.partition_index), p.acknowledgement_batches) for t in body.topics for p in t.partitions]
    try:
        refuse_preview(request.version)
        asked = ShareRequest(session, body.group_id, body.member_id)
        await asked.read(parts)
        share.advance(asked.identity, body.share_session_epoch)
    except Fault as fault:
        return ShareAcknowledgeResponse(error_code=error_of(fault), error_message=message_of(fault))
    await asked.settle(release=share.partitions if body.share_session_epoch == CLOSE else ())
    topics: dict[bytes, list[PartitionData]] = {}
    async for place in paced(dict(parts)):
        failure = asked.faults.get(place)
        result = PartitionData(place[1], partition_error(failure), message_of(failure), LeaderIdAndEpoch(-1, -1))
        topics.setdefault(place[0], []).append(result)
    responses = [ShareAcknowledgeTopicResponse(*topic) for topic in topics.items()]
    return ShareAcknowledgeResponse(acquisition_lock_timeout_ms=share.lease_ms, responses=responses)
