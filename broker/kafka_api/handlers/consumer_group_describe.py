"""ConsumerGroupDescribe, for groups whose partitions the broker assigns. For the others, clients ask DescribeGroups."""

from __future__ import annotations

from skidway.broker.kafka_api.authorized import group_operations
from skidway.broker.kafka_api.coordinators import consumers, group_error
from skidway.broker.kafka_api.errors import message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import CONSUMER_STATES, GroupPartition, KafkaMemberView, Pacer, attempt_each, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.consumer_group_describe import (
    Assignment,
    ConsumerGroupDescribeRequest,
    ConsumerGroupDescribeResponse,
    DescribedGroup,
    Member,
    TopicPartitions,
)

_CONSUMER_MEMBER = 1


async def handle(session: Session, request: Request[ConsumerGroupDescribeRequest]) -> ConsumerGroupDescribeResponse:
    names, describe = list(dict.fromkeys(request.body.group_ids)), consumers(session).describe
    views = await attempt_each(names, lambda name: describe(session.caller, name, session.deadline()))
    response, pacer = ConsumerGroupDescribeResponse(), Pacer()
    async for name, view in paced(zip(names, views, strict=True), pacer):
        if isinstance(view, Fault):
            response.groups.append(DescribedGroup(group_error(view), message_of(view), name))
            continue
        group = DescribedGroup(
            group_id=name,
            group_state=CONSUMER_STATES[view.state],
            group_epoch=view.epoch,
            assignment_epoch=view.epoch,
            assignor_name=view.assignor,
            members=[_member(member) async for member in paced(view.members, pacer)],
        )
        if request.body.include_authorized_operations:
            group.authorized_operations = group_operations(session, name)
        response.groups.append(group)
    return response


def _member(member: KafkaMemberView) -> Member:
    return Member(
        member_id=member.id,
        instance_id=member.instance_id or None,
        rack_id=member.profile.rack or None,
        member_epoch=member.epoch,
        client_id=member.profile.client_id,
        client_host=member.profile.client_host,
        subscribed_topic_names=list(member.profile.names),
        subscribed_topic_regex=member.profile.pattern,
        assignment=_assignment(member.assigned),
        target_assignment=_assignment(member.target),
        member_type=_CONSUMER_MEMBER,
    )


def _assignment(partitions: list[tuple[str, GroupPartition]]) -> Assignment:
    topics: dict[str, TopicPartitions] = {}
    for name, partition in partitions:
        if name not in topics:
            topics[name] = TopicPartitions(bytes.fromhex(partition.topic_id), name)
        topics[name].partitions.append(partition.number)
    return Assignment(list(topics.values()))
