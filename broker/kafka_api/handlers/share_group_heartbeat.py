"""ShareGroupHeartbeat: tells a share consumer the partitions of its topics. Any broker can answer it."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import member_error
from skidway.broker.kafka_api.errors import Error, Refusal, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.share_sessions import ShareMember, refuse_preview
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.share_group_heartbeat import (
    Assignment,
    ShareGroupHeartbeatRequest,
    ShareGroupHeartbeatResponse,
    TopicPartitions,
)

_JOIN = 0
_MAX_INT32 = 2**31 - 1
_MAX_MEMBER_ID = 255
_INTERVAL_MS = 5000
_INTERVAL_WITHOUT_TOPICS_MS = 500


async def handle(session: Session, request: Request[ShareGroupHeartbeatRequest]) -> ShareGroupHeartbeatResponse:
    session.advertised.was_reached = True
    try:
        refuse_preview(request.version)
        return await _answer(session, request.body)
    except Fault as fault:
        was_deleted_meanwhile = fault.code in (Code.UNKNOWN_TOPIC, Code.UNKNOWN_QUEUE)
        group = request.body.group_id
        error = Error.COORDINATOR_LOAD_IN_PROGRESS if was_deleted_meanwhile else member_error(session, group, fault)
        return ShareGroupHeartbeatResponse(error_code=error, error_message=message_of(fault))


async def _answer(session: Session, body: ShareGroupHeartbeatRequest) -> ShareGroupHeartbeatResponse:
    groups, identity, epoch = session.operations.share_groups, (body.group_id, body.member_id), body.member_epoch
    groups.admit(session.caller, body.group_id)
    if not 0 < len(body.member_id) <= _MAX_MEMBER_ID:
        raise Refusal(Error.INVALID_REQUEST, f"a member id has 1 to {_MAX_MEMBER_ID} characters")
    if epoch < _JOIN:
        session.share_member = None
        return ShareGroupHeartbeatResponse(member_id=body.member_id, member_epoch=epoch)
    member = session.share_member
    if body.subscribed_topic_names is not None:
        member = ShareMember(identity, body.subscribed_topic_names)
    elif epoch == _JOIN:
        raise Refusal(Error.INVALID_REQUEST, "a member that joins must name its topics")
    elif member is None or member.identity != identity:
        raise Refusal(Error.UNKNOWN_MEMBER_ID, "this connection has not been told the member's topics: join again")
    topics = await groups.subscribe(session.caller, body.group_id, member.topics, session.deadline())
    session.share_member, assigned = member, {topic.id: len(topic.partitions) for topic in topics}
    interval_ms = _INTERVAL_MS if len(topics) == len(set(member.topics)) else _INTERVAL_WITHOUT_TOPICS_MS
    response = ShareGroupHeartbeatResponse(
        member_id=body.member_id, member_epoch=epoch, heartbeat_interval_ms=interval_ms
    )
    if assigned != member.assigned:
        member.assigned, response.member_epoch = assigned, epoch % _MAX_INT32 + 1
        response.assignment = Assignment(
            [TopicPartitions(bytes.fromhex(topic_id), list(range(count))) for topic_id, count in assigned.items()]
        )
    return response
