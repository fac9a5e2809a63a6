"""OffsetCommit, to the commits that all protocols share."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import MemberIdentity, Offset, Pacer, Rejected, RejectionReason, paced, paced_map
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.offset_commit import (
    OffsetCommitRequest,
    OffsetCommitRequestPartition,
    OffsetCommitResponse,
    OffsetCommitResponsePartition,
    OffsetCommitResponseTopic,
)

_FIRST_WITH_MEMBER_EPOCH = 9
_FIRST_WITH_IDS = 10


async def handle(session: Session, request: Request[OffsetCommitRequest]) -> OffsetCommitResponse:
    body, response, pacer = request.body, OffsetCommitResponse(), Pacer()
    offsets: list[Offset] = []
    results: list[OffsetCommitResponsePartition] = []
    async for topic in paced(body.topics, pacer):
        has_id = request.version >= _FIRST_WITH_IDS
        name = session.topic_name(topic.topic_id) if has_id else topic.name
        answers = [OffsetCommitResponsePartition(p.partition_index, Error.UNKNOWN_TOPIC_ID) for p in topic.partitions]
        response.topics.append(OffsetCommitResponseTopic(topic.name, topic.topic_id, answers))
        if name is not None:
            topic_id = topic.topic_id.hex() if has_id else ""
            offsets += [_offset(name, topic_id, sent) async for sent in paced(topic.partitions, pacer)]
            results += answers
    member = MemberIdentity(
        body.group_id, body.member_id, body.generation_id_or_member_epoch, body.group_instance_id or ""
    )
    try:
        faults = await coordinator(session).commit(session.caller, member, offsets, session.deadline())
        errors = await paced_map(_commit_error, faults)
    except Fault as fault:
        errors = [_request_error(fault, request.version)] * len(results)
    for result, error in zip(results, errors, strict=True):
        result.error_code = error
    return response


def _offset(topic: str, topic_id: str, sent: OffsetCommitRequestPartition) -> Offset:
    metadata = sent.committed_metadata or ""
    return Offset(topic, sent.partition_index, sent.committed_offset, topic_id, metadata, sent.committed_leader_epoch)


def _request_error(fault: Fault, version: int) -> Error:
    """A group without commits ends with its last member. Clients of both protocols can recover from this code."""
    if version >= _FIRST_WITH_MEMBER_EPOCH and isinstance(fault, Rejected) and fault.reason is RejectionReason.NO_GROUP:
        return Error.UNKNOWN_MEMBER_ID
    return group_error(fault)


def _commit_error(fault: Fault | None) -> Error:
    return Error.OFFSET_METADATA_TOO_LARGE if fault and fault.code is Code.LIMIT_EXCEEDED else group_error(fault)
