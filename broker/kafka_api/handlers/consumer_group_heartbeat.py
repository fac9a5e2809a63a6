"""ConsumerGroupHeartbeat: joins, stays in and leaves a group whose partitions the broker assigns (KIP-848)."""

from __future__ import annotations

import uuid

from skidway.broker.kafka_api.coordinators import client_id_of, consumers, member_error
from skidway.broker.kafka_api.errors import Error, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import GroupPartition, InvalidGroupName, KafkaHeartbeat, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.consumer_group_heartbeat import (
    Assignment,
    ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse,
    TopicPartitions,
)

_FIRST_WITH_OWN_ID = 1
_ERRORS = {
    Code.INSTANCE_IN_USE: Error.UNRELEASED_INSTANCE_ID,
    # Clients retry this one. So in a rolling change of protocol, the new members wait until the classic ones are gone.
    Code.GROUP_PROTOCOL_MISMATCH: Error.COORDINATOR_LOAD_IN_PROGRESS,
}


async def handle(session: Session, request: Request[ConsumerGroupHeartbeatRequest]) -> ConsumerGroupHeartbeatResponse:
    beat = await _heartbeat(session, request)
    try:
        given = await consumers(session).heartbeat(session.caller, beat, session.deadline())
    except Fault as fault:
        error = member_error(session, beat.group, fault)
        error = Error.INVALID_REQUEST if isinstance(fault, InvalidGroupName) else _ERRORS.get(fault.code, error)
        return ConsumerGroupHeartbeatResponse(error_code=error, error_message=message_of(fault))
    response = ConsumerGroupHeartbeatResponse(
        member_id=beat.member_id, member_epoch=given.epoch, heartbeat_interval_ms=given.interval_ms
    )
    if given.partitions is not None:
        topics: dict[str, list[int]] = {}
        async for partition in paced(given.partitions):
            topics.setdefault(partition.topic_id, []).append(partition.number)
        response.assignment = Assignment([TopicPartitions(bytes.fromhex(key), held) for key, held in topics.items()])
    return response


async def _heartbeat(session: Session, request: Request[ConsumerGroupHeartbeatRequest]) -> KafkaHeartbeat:
    body, member_id = request.body, request.body.member_id
    if request.version < _FIRST_WITH_OWN_ID and not member_id and body.member_epoch == 0:
        member_id = str(uuid.UUID(session.operations.this_broker.random_id()))
    owned = None
    if body.topic_partitions is not None:
        listed = (GroupPartition(t.topic_id.hex(), number) for t in body.topic_partitions for number in t.partitions)
        owned = [partition async for partition in paced(listed)]
    return KafkaHeartbeat(
        group=body.group_id,
        member_id=member_id,
        epoch=body.member_epoch,
        names=None if body.subscribed_topic_names is None else tuple(body.subscribed_topic_names),
        pattern=body.subscribed_topic_regex,
        owned=owned,
        rebalance_timeout_ms=None if body.rebalance_timeout_ms == -1 else body.rebalance_timeout_ms,
        instance_id=body.instance_id,
        assignor=body.server_assignor,
        rack=body.rack_id,
        client_id=client_id_of(request),
        client_host=f"/{session.host}",
    )
