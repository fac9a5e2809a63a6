"""`DeleteRecords`: has each partition's leader move the start of its log. Partitions succeed or fail alone."""

from __future__ import annotations

import asyncio
from collections import defaultdict

from skidway.broker.gateway import messages
from skidway.broker.node import rpc
from skidway.broker.node.log_bounds import delete_records_before
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.coordinator.metadata.image import Topic
from skidway.v1 import admin_pb2 as pb
from skidway.wire.errors import Code, Fault

_AT_ONCE = 64  # Each syncs a file.
_FORWARD_SECONDS = 10.0  # So that a frozen leader leaves the caller time to try its successor.


async def delete_records(node: Node, request: pb.DeleteRecordsRequest, deadline: float) -> pb.DeleteRecordsResponse:
    topic = await node.admin.find_topic(request.topic, deadline)
    node.admin.require_level(2, "deleting records")
    if not request.partitions:
        raise Fault(Code.INVALID_ARGUMENT, "the request names no partition: name each with its new start")
    named: set[int] = set()
    by_leader: dict[int, list[pb.DeleteBefore]] = defaultdict(list)
    async for asked in paced(request.partitions):
        leader = topic.partition(asked.partition).leader
        if asked.partition in named:
            raise Fault(Code.INVALID_ARGUMENT, f"the request names partition {asked.partition} twice: keep one")
        named.add(asked.partition)
        # What cannot be forwarded stays here, where the node says why it fails.
        by_leader[node.node_id if leader is None or request.leader_only else leader].append(asked)
    topic_id = request.topic_id or topic.id
    _require_same(topic, topic_id)

    async def ask(leader: int, parts: list[pb.DeleteBefore]) -> list[pb.DeleteRecordsResult]:
        if leader != node.node_id:
            onward = pb.DeleteRecordsRequest(topic=topic.name, topic_id=topic_id, partitions=parts, leader_only=True)
            return await _forward(node, leader, onward, deadline)
        done: list[pb.DeleteRecordsResult] = []
        for at in range(0, len(parts), _AT_ONCE):
            some = parts[at : at + _AT_ONCE]
            done += await asyncio.gather(*(_delete_here(node, topic, asked, deadline) for asked in some))
        return done

    answers = await asyncio.gather(*(ask(*each) for each in by_leader.items()))
    results = {result.partition: result for answer in answers for result in answer}
    return pb.DeleteRecordsResponse(results=[results[asked.partition] for asked in request.partitions])


def _require_same(topic: Topic, topic_id: str) -> None:
    if topic.id != topic_id:
        raise Fault(Code.UNKNOWN_TOPIC, f"topic {topic.name!r} was deleted and made again, so it has other records")


async def _delete_here(node: Node, topic: Topic, asked: pb.DeleteBefore, deadline: float) -> pb.DeleteRecordsResult:
    try:
        _require_same(node.image.topic(topic.name), topic.id)
        start = await delete_records_before(node, topic.name, asked.partition, asked.offset, deadline)
    except Fault as fault:
        return pb.DeleteRecordsResult(partition=asked.partition, error=messages.error_message(fault))
    return pb.DeleteRecordsResult(partition=asked.partition, log_start_offset=start)


async def _forward(
    node: Node, leader: int, request: pb.DeleteRecordsRequest, deadline: float
) -> list[pb.DeleteRecordsResult]:
    address = node.membership.peers.address_of(leader)
    until = min(deadline, node.env.now() + _FORWARD_SECONDS)
    try:
        return list((await node.env.network.call(address, rpc.DELETE_RECORDS, request, until)).results)
    except ConnectionError:
        fault = Fault(Code.OUTCOME_UNKNOWN, f"the leader, node {leader}, did not answer: try again")
    except Fault as refusal:
        fault = refusal
    error = messages.error_message(fault)
    return [pb.DeleteRecordsResult(partition=asked.partition, error=error) for asked in request.partitions]
