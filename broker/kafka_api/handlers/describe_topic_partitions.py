"""DescribeTopicPartitions: topics in the order of their names, a page of partitions at a time (KIP-966)."""

from __future__ import annotations

from collections.abc import Collection

from skidway.broker.kafka_api.addresses import kafka_address
from skidway.broker.kafka_api.authorized import topic_operations
from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Denied, Partition, Topic, is_internal, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_topic_partitions import (
    Cursor,
    DescribeTopicPartitionsRequest,
    DescribeTopicPartitionsResponse,
    DescribeTopicPartitionsResponsePartition,
    DescribeTopicPartitionsResponseTopic,
)

_MAX_PAGE = 2000


async def handle(session: Session, request: Request[DescribeTopicPartitionsRequest]) -> DescribeTopicPartitionsResponse:
    body = request.body
    names, cursor = sorted({topic.name for topic in body.topics}), body.cursor or Cursor()
    if cursor.partition_index < 0 or (names and body.cursor and cursor.topic_name not in names):
        refused = [DescribeTopicPartitionsResponseTopic(Error.INVALID_REQUEST, topic.name) for topic in body.topics]
        return DescribeTopicPartitionsResponse(topics=refused)
    try:
        found = await session.operations.topics.metadata(session.caller, names or None, session.deadline())
    except Fault as fault:
        raise Hangup(f"it must ask another broker, as {fault}") from None
    online = {node for node, broker in found.brokers.items() if kafka_address(broker)}
    response, room = DescribeTopicPartitionsResponse(), min(max(body.response_partition_limit, 1), _MAX_PAGE)
    async for name, topic in paced([item for item in found.topics.items() if item[0] >= cursor.topic_name]):
        if not room:
            response.next_cursor = Cursor(name, 0)
            break
        shown = DescribeTopicPartitionsResponseTopic(name=name)
        response.topics.append(shown)
        if not isinstance(topic, Denied):
            shown.topic_authorized_operations = topic_operations(session, name)
        if not isinstance(topic, Topic):
            shown.error_code = error_of(topic)
            continue
        first = cursor.partition_index if name == cursor.topic_name else 0
        shown.topic_id, shown.is_internal = bytes.fromhex(topic.id), is_internal(name)
        shown.partitions = [_partition(p, online) async for p in paced(topic.partitions[first : first + room])]
        if first + room < len(topic.partitions):
            response.next_cursor = Cursor(name, first + room)
            break
        room -= len(shown.partitions)
    return response


def _partition(partition: Partition, online: Collection[int]) -> DescribeTopicPartitionsResponsePartition:
    return DescribeTopicPartitionsResponsePartition(
        partition_index=partition.index,
        leader_id=partition.leader if partition.leader is not None and partition.leader in online else -1,
        leader_epoch=partition.leader_epoch,
        replica_nodes=list(partition.replicas),
        isr_nodes=list(partition.isr),
        eligible_leader_replicas=list(partition.eligible),
        last_known_elr=list(partition.crashed),
        offline_replicas=[node for node in partition.replicas if node not in online],
    )
