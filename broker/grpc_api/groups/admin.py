"""The calls of `AdminService` that concern groups."""

from __future__ import annotations

import asyncio
from functools import partial

from skidway.broker.grpc_api.calls import Context, deadline_of, handler
from skidway.broker.grpc_api.groups.forwarding import Forwarder
from skidway.broker.grpc_api.router import OffsetQuery, Router
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import Offsets, Patience, Position
from skidway.coordinator.groups import GroupState, Offset, PartitionView, Summary
from skidway.coordinator.metadata.image import BrokerState
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.v1 import admin_pb2 as pb
from skidway.v1 import group_pb2
from skidway.v1.admin_pb2_grpc import AdminServiceStub
from skidway.wire.batch import iter_batches
from skidway.wire.errors import Code, Fault
from skidway.wire.records import decode_records

_STATES = {
    GroupState.EMPTY: pb.GROUP_STATE_EMPTY,
    GroupState.REBALANCING: pb.GROUP_STATE_REBALANCING,
    GroupState.STABLE: pb.GROUP_STATE_STABLE,
}
_READS_AT_ONCE = 16
_REPLY_MARGIN = 0.2


class GroupAdmin:
    def __init__(self, node: Node, router: Router) -> None:
        self._node = node
        self._router = router
        self._forwarder = Forwarder(node, router)

    @handler
    async def ListGroups(self, request: pb.ListGroupsRequest, context: Context) -> pb.ListGroupsResponse:
        deadline = deadline_of(context)
        await self._node.admin.joined(deadline)
        if request.leader_only:
            return await self._own_groups(deadline)
        return await self._forwarder.retry(partial(self._all_groups, deadline), deadline)

    @handler
    async def DescribeGroup(self, request: pb.DescribeGroupRequest, context: Context) -> pb.DescribeGroupResponse:
        deadline = deadline_of(context)
        here = partial(self._describe_group, request.name, deadline)
        return await self._forwarder.call(
            request.name, request, deadline, here, lambda channel: AdminServiceStub(channel).DescribeGroup
        )

    @handler
    async def SeekGroup(self, request: pb.SeekGroupRequest, context: Context) -> pb.SeekGroupResponse:
        if request.WhichOneof("to") is None or (
            request.HasField("edge") and request.edge not in (group_pb2.EDGE_EARLIEST, group_pb2.EDGE_LATEST)
        ):
            raise Fault(Code.INVALID_ARGUMENT, "the seek has no target: give an edge, an offset or a timestamp")
        deadline = deadline_of(context)
        here = partial(self._seek_group, request, deadline)
        return await self._forwarder.call(
            request.name, request, deadline, here, lambda channel: AdminServiceStub(channel).SeekGroup
        )

    @handler
    async def DeleteGroup(self, request: pb.DeleteGroupRequest, context: Context) -> pb.DeleteGroupResponse:
        deadline = deadline_of(context)

        async def here() -> pb.DeleteGroupResponse:
            await self._node.groups.delete(request.name, deadline)
            return pb.DeleteGroupResponse()

        # A repeat could find the group gone and say that it never was there.
        return await self._forwarder.call(
            request.name,
            request,
            deadline,
            here,
            lambda channel: AdminServiceStub(channel).DeleteGroup,
            repeatable=False,
        )

    async def _own_groups(self, deadline: float) -> pb.ListGroupsResponse:
        shards = await self._node.groups.summaries(deadline)
        groups = [self._summary_message(summary) for summaries in shards.values() for summary in summaries]
        return pb.ListGroupsResponse(groups=groups, commits_partitions=list(shards))

    async def _all_groups(self, deadline: float) -> pb.ListGroupsResponse:
        topic = self._node.image.topics.get(COMMITS_TOPIC)
        if topic is None:
            return pb.ListGroupsResponse()
        missing = {partition.index for partition in topic.partitions}
        groups: dict[str, pb.GroupSummary] = {}
        for leader in sorted({p.leader for p in topic.partitions if p.leader is not None}):
            if leader == self._node.node_id:
                reply = await self._own_groups(deadline)
            else:
                reply = await self._forwarder.send(
                    leader,
                    pb.ListGroupsRequest(),
                    deadline,
                    lambda channel: AdminServiceStub(channel).ListGroups,
                    partial(self._is_fenced, leader),
                )
            missing.difference_update(reply.commits_partitions)
            groups.update((group.name, group) for group in reply.groups)
        if missing:
            raise Fault(
                Code.COORDINATOR_LOADING,
                f"the groups in partitions {sorted(missing)} of the commits topic have no coordinator: "
                "try again, and see `skidway cluster status` if this lasts",
            )
        return pb.ListGroupsResponse(groups=[groups[name] for name in sorted(groups)])

    async def _is_fenced(self, node_id: int) -> bool:
        broker = self._node.image.brokers.get(node_id)
        return broker is None or broker.state is BrokerState.FENCED

    def _summary_message(self, summary: Summary) -> pb.GroupSummary:
        return pb.GroupSummary(
            name=summary.name,
            state=_STATES[summary.state],
            members=summary.members,
            topics=summary.topics,
            coordinator=self._node.node_id,
        )

    async def _describe_group(self, name: str, deadline: float) -> pb.DescribeGroupResponse:
        view = await self._node.groups.describe(name, deadline)
        found = await self._router.list_offsets([OffsetQuery(p.topic, p.partition) for p in view.partitions])
        turn = asyncio.Semaphore(_READS_AT_ONCE)

        async def describe(partition: PartitionView, offsets: Offsets) -> pb.GroupPartition:
            message = _partition_message(partition, offsets)
            if message.lag:
                async with turn:
                    await self._add_lag_seconds(message, partition.topic_id, deadline)
            return message

        return pb.DescribeGroupResponse(
            group=self._summary_message(view.summary),
            members=[
                pb.GroupMember(
                    member_id=m.id, instance_id=m.instance_id, client_name=m.client_name, topics=m.topics, away=m.away
                )
                for m in view.members
            ],
            partitions=await asyncio.gather(*map(describe, view.partitions, found)),
        )

    async def _add_lag_seconds(self, message: pb.GroupPartition, topic_id: str, deadline: float) -> None:
        env, offset = self._node.env, message.high_watermark - message.lag
        while offset < message.high_watermark:  # Compaction may have emptied the first batches.
            position = Position(message.topic, message.partition, offset, 1, topic_id)
            try:
                if env.now() >= deadline - _REPLY_MARGIN:
                    raise Fault(Code.TIMED_OUT, "there was no time left to read the record: allow the call more")
                (fetched,) = await self._router.fetch([position], 1, 1, Patience(env.now()))
                if fetched.fault is not None:
                    raise fetched.fault
                records = await env.offload(partial(decode_records, fetched.batches, from_offset=offset))
            except Fault as fault:
                message.error.CopyFrom(Fault(fault.code, f"the lag in seconds is unknown: {fault}").to_proto())
                return
            if records:
                message.lag_seconds = max(0, env.wall_ms() - records[0].timestamp_ms) / 1000
                return
            offset = max((h.next_offset for _, h in iter_batches(fetched.batches)), default=message.high_watermark)
        message.lag_seconds = 0

    async def _seek_group(self, request: pb.SeekGroupRequest, deadline: float) -> pb.SeekGroupResponse:
        topic = await self._node.admin.find_topic(request.topic, deadline)
        indexes = sorted({topic.partition(index).index for index in request.partitions or range(len(topic.partitions))})
        commits = await self._node.groups.commits(request.name, deadline)
        before = {commit.partition: commit.offset for commit in commits if commit.topic_id == topic.id}
        timestamp_ms = request.timestamp_ms if request.HasField("timestamp_ms") else None
        found = await self._router.list_offsets([OffsetQuery(topic.name, index, timestamp_ms) for index in indexes])
        moves = [
            Offset(topic.name, index, _seek_target(request, index, offsets), topic.id)
            for index, offsets in zip(indexes, found, strict=True)
        ]
        if not request.dry_run:
            await self._node.groups.commit(request.name, "", 0, moves, deadline, whole=True)
        return pb.SeekGroupResponse(
            results=[
                pb.SeekResult(partition=move.partition, old_offset=before.get(move.partition), new_offset=move.offset)
                for move in moves
            ]
        )


def _partition_message(partition: PartitionView, offsets: Offsets) -> pb.GroupPartition:
    committed = partition.committed_offset
    message = pb.GroupPartition(
        topic=partition.topic,
        partition=partition.partition,
        member_id=partition.member_id or "",
        current_offset=partition.current_offset,
        committed_offset=committed,
    )
    if offsets.fault is not None:
        message.error.CopyFrom(offsets.fault.to_proto())
        return message
    start, watermark, end = offsets.log_start_offset, offsets.high_watermark, offsets.log_end_offset
    message.log_start_offset, message.high_watermark, message.log_end_offset = start, watermark, end
    message.lag = max(0, watermark - max(start, committed or 0))
    if not message.lag:
        message.lag_seconds = 0
    if committed is not None and not start <= committed <= end:
        trouble = (
            f"retention deleted {start - committed} records that the group had not read"
            if committed < start
            else f"the commit lies beyond the end of the log, {end}"
        )
        message.error.CopyFrom(Fault(Code.OFFSET_OUT_OF_RANGE, f"{trouble}: use `skidway group seek`").to_proto())
    return message


def _seek_target(request: pb.SeekGroupRequest, index: int, offsets: Offsets) -> int:
    if offsets.fault is not None:
        raise offsets.fault
    start, end = offsets.log_start_offset, offsets.high_watermark
    if request.HasField("edge"):
        return start if request.edge == group_pb2.EDGE_EARLIEST else end
    if request.HasField("timestamp_ms"):
        return end if offsets.found is None else offsets.found[0]
    if not start <= request.offset <= end:
        raise Fault(
            Code.OFFSET_OUT_OF_RANGE,
            f"partition {index} of {request.topic!r} has no offset {request.offset}, so nothing was moved: "
            f"use {start} to {end}, or name only the partitions that have it",
        )
    return request.offset
