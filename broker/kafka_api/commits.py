"""OffsetCommit, OffsetFetch and OffsetDelete, on the commits that both protocols share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.coordinators import coordinator, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import MemberIdentity, Offset
from skidway.wire.errors import Code, Fault

_FIRST_WITH_GROUP_ERROR = 2


async def offset_commit(session: Session, request: Request) -> Struct:
    body = request.body
    member = MemberIdentity(
        body.group_id, body.member_id, body.generation_id_or_member_epoch, body.group_instance_id or ""
    )
    offsets = [
        Offset(
            topic.name, p.partition_index, p.committed_offset, "", p.committed_metadata or "", p.committed_leader_epoch
        )
        for topic in body.topics
        for p in topic.partitions
    ]
    try:
        faults = await coordinator(session).commit(session.caller, member, offsets, session.deadline())
    except Fault as fault:
        return Struct(topics=_by_topic(body.topics, [group_error(fault)] * len(offsets)))
    return Struct(topics=_by_topic(body.topics, map(_commit_error, faults)))


def _commit_error(fault: Fault | None) -> Error:
    return Error.OFFSET_METADATA_TOO_LARGE if fault and fault.code is Code.LIMIT_EXCEEDED else group_error(fault)


async def offset_fetch(session: Session, request: Request) -> Struct:
    body, error = request.body, Error.NONE
    named = [topic.name for topic in body.topics or ()]
    try:
        commits, denials = await coordinator(session).list_commits(
            session.caller, body.group_id, named, session.deadline()
        )
    except Fault as fault:
        commits, denials, error = [], {}, group_error(fault)
        if request.version >= _FIRST_WITH_GROUP_ERROR:
            return Struct(error_code=error)
    found = {(commit.topic, commit.partition): commit for commit in commits}
    asked = found if body.topics is None else [(t.name, index) for t in body.topics for index in t.partition_indexes]
    topics: dict[str, list[Struct]] = {}
    for name, index in dict.fromkeys(asked):
        commit = found.get((name, index)) or Offset(name, index, -1)
        topics.setdefault(name, []).append(
            Struct(
                partition_index=index,
                committed_offset=commit.offset,
                committed_leader_epoch=commit.leader_epoch,
                metadata=commit.metadata,
                error_code=error or group_error(denials.get(name)),
            )
        )
    return Struct(topics=[Struct(name=name, partitions=partitions) for name, partitions in topics.items()])


async def offset_delete(session: Session, request: Request) -> Struct:
    body = request.body
    partitions = [(topic.name, p.partition_index) for topic in body.topics for p in topic.partitions]
    try:
        faults = await coordinator(session).delete_commits(
            session.caller, body.group_id, partitions, session.deadline()
        )
    except Fault as fault:
        return Struct(error_code=group_error(fault))
    return Struct(topics=_by_topic(body.topics, map(group_error, faults)))


def _by_topic(topics: Sequence[Any], errors: Iterable[Error]) -> list[Struct]:
    """`errors` has one for each partition of the request, in order."""
    each = iter(errors)
    return [
        Struct(
            name=topic.name,
            partitions=[Struct(partition_index=p.partition_index, error_code=next(each)) for p in topic.partitions],
        )
        for topic in topics
    ]
