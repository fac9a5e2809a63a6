"""OffsetFetch. Versions before 8 ask about one group, and are answered as a list of one."""

from __future__ import annotations

from functools import partial

from skidway.broker.kafka_api.coordinators import consumers, coordinator, group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import MemberIdentity, Offset, Pacer, paced, paced_map
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.offset_fetch import (
    OffsetFetchRequest,
    OffsetFetchRequestGroup,
    OffsetFetchRequestTopics,
    OffsetFetchResponse,
    OffsetFetchResponseGroup,
    OffsetFetchResponsePartition,
    OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
)
from skidway.wire.kafka.schema import NO_ID

_FIRST_WITH_GROUP_ERROR = 2
_FIRST_WITH_GROUPS = 8
_FIRST_WITH_IDS = 10


async def handle(session: Session, request: Request[OffsetFetchRequest]) -> OffsetFetchResponse:
    body, version, deadline = request.body, request.version, session.deadline()
    answer = partial(_group, session, version, body.require_stable, deadline)
    if version >= _FIRST_WITH_GROUPS:
        # A group that is named many times is answered once, or a short request could ask for a reply of any size.
        groups = {group.group_id: group for group in body.groups}.values()
        return OffsetFetchResponse(groups=[await answer(group) async for group in paced(groups)])
    asked = [OffsetFetchRequestTopics(topic.name, NO_ID, topic.partition_indexes) for topic in body.topics or ()]
    one = OffsetFetchRequestGroup(body.group_id, topics=None if body.topics is None else asked)
    found = await answer(one)
    response = OffsetFetchResponse(error_code=found.error_code)
    async for topic in paced(found.topics):
        response.topics.append(OffsetFetchResponseTopic(topic.name, await paced_map(_in_old_form, topic.partitions)))
    return response


def _in_old_form(p: OffsetFetchResponsePartitions) -> OffsetFetchResponsePartition:
    return OffsetFetchResponsePartition(
        p.partition_index, p.committed_offset, p.committed_leader_epoch, p.metadata, p.error_code
    )


async def _group(
    session: Session, version: int, require_stable: bool, deadline: float, group: OffsetFetchRequestGroup
) -> OffsetFetchResponseGroup:
    response, asked = OffsetFetchResponseGroup(group.group_id), group.topics or []
    names = [session.topic_name(topic.topic_id) if version >= _FIRST_WITH_IDS else topic.name for topic in asked]
    try:
        if group.member_id or group.member_epoch >= 0:
            member = MemberIdentity(group.group_id, group.member_id or "", group.member_epoch)
            await consumers(session).check_member(session.caller, member, deadline)
        commits, unstable, denials = await coordinator(session).list_commits(
            session.caller, group.group_id, [name for name in names if name is not None], deadline
        )
    except Fault as fault:
        commits, unstable, denials, response.error_code = [], set(), {}, group_error(fault)
        if version >= _FIRST_WITH_GROUP_ERROR:
            return response

    topics: dict[tuple[str, bytes], dict[int, OffsetFetchResponsePartitions]] = {}
    pacer = Pacer()

    def result(topic: str, commit: Offset, error: int = Error.NONE) -> OffsetFetchResponsePartitions:
        if require_stable and not error and (topic, commit.partition) in unstable:
            return _result(Offset("", commit.partition, -1), Error.UNSTABLE_OFFSET_COMMIT)
        return _result(commit, error)

    if group.topics is None:
        async for commit in paced(commits, pacer):
            results = topics.setdefault((commit.topic, bytes.fromhex(commit.topic_id)), {})
            results[commit.partition] = result(commit.topic, commit)
    found = {(commit.topic, commit.partition): commit for commit in commits}
    async for topic, name in paced(zip(asked, names, strict=True), pacer):
        error = Error.UNKNOWN_TOPIC_ID if name is None else response.error_code or group_error(denials.get(name))
        async for index in paced(topic.partition_indexes, pacer):
            commit = found.get((name or "", index)) or Offset("", index, -1)
            topics.setdefault((topic.name, topic.topic_id), {})[index] = result(name or "", commit, error)
    response.topics = [OffsetFetchResponseTopics(*key, list(results.values())) for key, results in topics.items()]
    return response


def _result(commit: Offset, error: int) -> OffsetFetchResponsePartitions:
    return OffsetFetchResponsePartitions(commit.partition, commit.offset, commit.leader_epoch, commit.metadata, error)
