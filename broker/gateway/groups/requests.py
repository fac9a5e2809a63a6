"""Each request about a group: answered here if this node coordinates the group, and otherwise forwarded."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial
from itertools import chain

from skidway.broker.gateway.forwarding.coordinators import CoordinatorRouter
from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.groups.lag import measure_lag
from skidway.broker.gateway.groups.lag_totals import lag_totals
from skidway.broker.gateway.groups.seek import check_seek, seek_group
from skidway.broker.gateway.limits import check_not_negative
from skidway.broker.node import rpc
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced, paced_map
from skidway.coordinator.groups import GroupState, Heartbeat, Offset, Partition, Summary
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.v1 import admin_pb2
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Fault

_STATES = {
    GroupState.EMPTY: admin_pb2.GROUP_STATE_EMPTY,
    GroupState.REBALANCING: admin_pb2.GROUP_STATE_REBALANCING,
    GroupState.STABLE: admin_pb2.GROUP_STATE_STABLE,
}


class GroupRequests:
    def __init__(self, node: Node, partitions: PartitionRouter) -> None:
        self._node = node
        self._groups = node.groups
        self._partitions = partitions
        self._coordinators = CoordinatorRouter(node, COMMITS_TOPIC, "group", node.groups.find_coordinator)

    async def heartbeat(self, request: pb.HeartbeatRequest, deadline: float) -> pb.HeartbeatResponse:
        check_not_negative(request, "max_wait_ms")

        async def here() -> pb.HeartbeatResponse:
            if request.leave:
                await self._groups.leave(request.group, request.member_id, deadline, for_good=request.for_good)
                return pb.HeartbeatResponse()
            beat = await _heartbeat_from(request)
            assignment = await self._groups.heartbeat(beat, request.max_wait_ms / 1000, deadline)
            return pb.HeartbeatResponse(
                member_epoch=assignment.epoch,
                assignment=[
                    pb.AssignedPartition(
                        topic=p.topic, topic_id=p.topic_id, partition=p.partition, committed_offset=p.committed_offset
                    )
                    async for p in paced(assignment.partitions)
                ],
                missing_topics=assignment.missing_topics,
                more_coming=assignment.more_coming,
                coordinator=self._node.node_id,
            )

        return await self._coordinators.route(request.group, rpc.HEARTBEAT, request, deadline, here)

    async def commit(self, request: pb.CommitRequest, deadline: float) -> pb.CommitResponse:
        async def here() -> pb.CommitResponse:
            offsets = await paced_map(_offset_from, request.offsets)
            results = await self._groups.commit(
                request.group, request.member_id, request.member_epoch, offsets, deadline
            )
            faults = [fault for fault in results if fault is not None]
            if len(faults) == len(results) and len({fault.code for fault in faults}) == 1:
                raise faults[0]
            response = pb.CommitResponse()
            async for fault in paced(results):
                response.results.add(error=None if fault is None else fault.to_proto())
            return response

        return await self._coordinators.route(request.group, rpc.COMMIT, request, deadline, here)

    async def list_commits(self, request: pb.ListCommitsRequest, deadline: float) -> pb.ListCommitsResponse:
        async def here() -> pb.ListCommitsResponse:
            wanted = {topic async for topic in paced(request.topics)}
            if request.require_stable:
                commits = await self._groups.stable_commits(request.group, wanted or None, deadline)
            else:
                commits = await self._groups.commits(request.group, deadline)
            return pb.ListCommitsResponse(
                offsets=[
                    pb.CommittedOffset(
                        topic=o.topic, partition=o.partition, offset=o.offset, topic_id=o.topic_id, metadata=o.metadata
                    )
                    async for o in paced(commits)
                    if not wanted or o.topic in wanted
                ]
            )

        return await self._coordinators.route(request.group, rpc.LIST_COMMITS, request, deadline, here)

    async def list_groups(self, request: admin_pb2.ListGroupsRequest, deadline: float) -> admin_pb2.ListGroupsResponse:
        await self._node.admin.joined(deadline)
        if request.leader_only:
            return await self._own_groups(request.with_lag, deadline)
        here = partial(self._own_groups, request.with_lag, deadline)
        replies = await self._coordinators.ask_all(
            rpc.LIST_GROUPS, request, deadline, here, lambda reply: reply.commits_partitions
        )
        groups = {group.name: group for reply in replies async for group in paced(reply.groups)}
        return admin_pb2.ListGroupsResponse(groups=[groups[name] for name in sorted(groups)])

    async def describe(
        self, request: admin_pb2.DescribeGroupRequest, deadline: float
    ) -> admin_pb2.DescribeGroupResponse:
        async def here() -> admin_pb2.DescribeGroupResponse:
            view = await self._groups.describe(request.name, deadline)
            return admin_pb2.DescribeGroupResponse(
                group=self._summary_message(view.summary),
                members=[
                    admin_pb2.GroupMember(
                        member_id=m.id,
                        instance_id=m.instance_id,
                        client_name=m.client_name,
                        topics=m.topics,
                        away=m.away,
                    )
                    for m in view.members
                ],
                partitions=await measure_lag(self._node, self._partitions, view.partitions, deadline),
            )

        return await self._coordinators.route(request.name, rpc.DESCRIBE_GROUP, request, deadline, here)

    async def seek(self, request: admin_pb2.SeekGroupRequest, deadline: float) -> admin_pb2.SeekGroupResponse:
        check_seek(request)
        here = partial(seek_group, self._node, self._partitions, request, deadline)
        return await self._coordinators.route(request.name, rpc.SEEK_GROUP, request, deadline, here)

    async def delete(self, request: admin_pb2.DeleteGroupRequest, deadline: float) -> admin_pb2.DeleteGroupResponse:
        async def here() -> admin_pb2.DeleteGroupResponse:
            await self._groups.delete(request.name, deadline)
            return admin_pb2.DeleteGroupResponse()

        # A repeat could find the group gone and say that it never was there.
        return await self._coordinators.route(request.name, rpc.DELETE_GROUP, request, deadline, here, repeatable=False)

    async def _own_groups(self, with_lag: bool, deadline: float) -> admin_pb2.ListGroupsResponse:
        shards = await self._node.groups.summaries(deadline)
        groups = await paced_map(self._summary_message, chain.from_iterable(shards.values()))
        if with_lag:
            await self._add_lags({group.name: group for group in groups}, deadline)
        return admin_pb2.ListGroupsResponse(groups=groups, commits_partitions=list(shards))

    async def _add_lags(self, groups: dict[str, admin_pb2.GroupSummary], deadline: float) -> None:
        """A leader that does not answer must leave time to list the groups without their lag."""
        now = self._node.env.now
        until = now() + (deadline - now()) / 2
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(until - now()):
                views = [view async for some in self._groups.views(until) for view in some]
                totals = await lag_totals(self._node, self._partitions, views, until)
            async for (name, topic), total in paced(totals.items()):
                if name in groups:
                    groups[name].lags.add(
                        topic=topic,
                        lag=total.records if total.has_all_records else None,
                        lag_seconds=total.seconds if total.has_all_seconds else None,
                    )

    def _summary_message(self, summary: Summary) -> admin_pb2.GroupSummary:
        return admin_pb2.GroupSummary(
            name=summary.name,
            state=_STATES[summary.state],
            members=summary.members,
            topics=summary.topics,
            coordinator=self._node.node_id,
        )


def _offset_from(message: pb.CommittedOffset) -> Offset:
    return Offset(message.topic, message.partition, message.offset, message.topic_id, message.metadata)


async def _heartbeat_from(request: pb.HeartbeatRequest) -> Heartbeat:
    return Heartbeat(
        group=request.group,
        member_id=request.member_id,
        epoch=request.member_epoch,
        topics=tuple(request.topics),
        owned={
            Partition(held.topic_id, held.partition): held.current_offset if held.HasField("current_offset") else None
            async for held in paced(request.owned)
        },
        session_timeout_ms=request.session_timeout_ms,
        processing_timeout_ms=request.processing_timeout_ms,
        instance_id=request.instance_id,
        client_name=request.client_name,
    )
