"""OffsetCommit, OffsetFetch and OffsetDelete, on the commits that both protocols share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.coordinators import coordinate, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.coordinator.groups import Offset
from skidway.coordinator.groups.classic_model import MemberIdentity
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.errors import Code, Fault

_FIRST_WITH_GROUP_ERROR = 2


async def offset_commit(session: Session, request: Request) -> Struct:
    body = request.body
    caller = MemberIdentity(
        body.group_id, body.member_id, body.generation_id_or_member_epoch, body.group_instance_id or ""
    )
    offsets = [
        Offset(
            topic.name, p.partition_index, p.committed_offset, "", p.committed_metadata or "", p.committed_leader_epoch
        )
        for topic in body.topics
        for p in topic.partitions
    ]
    denials = {topic.name: session.denial(Action.READ, Resource.TOPIC, topic.name) for topic in body.topics}
    commit = partial(session.node.groups.classic.commit, caller, [o for o in offsets if not denials[o.topic]])
    try:
        outcomes = iter(await coordinate(session, caller.group, commit))
    except Fault as fault:
        return Struct(topics=_by_topic(body.topics, [group_error(fault)] * len(offsets)))
    return Struct(topics=_by_topic(body.topics, (_commit_error(denials[o.topic] or next(outcomes)) for o in offsets)))


def _commit_error(fault: Fault | None) -> Error:
    return Error.OFFSET_METADATA_TOO_LARGE if fault and fault.code is Code.LIMIT_EXCEEDED else group_error(fault)


async def offset_fetch(session: Session, request: Request) -> Struct:
    body, error = request.body, Error.NONE
    is_shown = partial(session.may, Action.DESCRIBE, Resource.TOPIC)
    try:
        commits = await coordinate(
            session, body.group_id, partial(session.node.groups.commits, body.group_id), Action.DESCRIBE
        )
    except Fault as fault:
        commits, error = [], group_error(fault)
        if request.version >= _FIRST_WITH_GROUP_ERROR:
            return Struct(error_code=error)
    found = {(commit.topic, commit.partition): commit for commit in commits if is_shown(commit.topic)}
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
                error_code=error if error or is_shown(name) else Error.TOPIC_AUTHORIZATION_FAILED,
            )
        )
    return Struct(topics=[Struct(name=name, partitions=partitions) for name, partitions in topics.items()])


async def offset_delete(session: Session, request: Request) -> Struct:
    body = request.body
    partitions = [(topic.name, p.partition_index) for topic in body.topics for p in topic.partitions]
    denials = {topic.name: session.denial(Action.DESCRIBE, Resource.TOPIC, topic.name) for topic in body.topics}
    delete = partial(
        session.node.groups.classic.delete_commits, body.group_id, [p for p in partitions if not denials[p[0]]]
    )
    try:
        outcomes = iter(await coordinate(session, body.group_id, delete, Action.ADMIN))
    except Fault as fault:
        return Struct(error_code=group_error(fault))
    return Struct(
        topics=_by_topic(body.topics, (group_error(denials[name] or next(outcomes)) for name, _ in partitions))
    )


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
