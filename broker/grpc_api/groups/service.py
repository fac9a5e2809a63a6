"""`skidway.v1.GroupService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from skidway.broker.grpc_api.calls import DEFAULT_TIMEOUT, Context, deadline_of, handler
from skidway.broker.grpc_api.groups.member_calls import MemberCalls
from skidway.broker.grpc_api.groups.subscription import Subscription, check_subscription
from skidway.broker.grpc_api.router import Router
from skidway.broker.node.node import Node
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_SUBSCRIPTIONS = 1000


class GroupServicer:
    def __init__(self, node: Node, router: Router) -> None:
        self._node = node
        self._router = router
        self._calls = MemberCalls(node, router)
        self._subscriptions = 0

    @handler
    async def Heartbeat(self, request: pb.HeartbeatRequest, context: Context) -> pb.HeartbeatResponse:
        return await self._calls.heartbeat(request, deadline_of(context))

    @handler
    async def Commit(self, request: pb.CommitRequest, context: Context) -> pb.CommitResponse:
        return await self._calls.commit(request, deadline_of(context))

    @handler
    async def ListCommits(self, request: pb.ListCommitsRequest, context: Context) -> pb.ListCommitsResponse:
        return await self._calls.list_commits(request, deadline_of(context))

    @handler
    async def Subscribe(self, requests: AsyncIterator[pb.SubscribeRequest], context: Context) -> None:
        if self._subscriptions >= MAX_SUBSCRIPTIONS:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"node {self._node.node_id} serves {MAX_SUBSCRIPTIONS} subscriptions, which is the limit: "
                "subscribe through another broker",
            )
        self._subscriptions += 1
        try:
            asked = await _first_message(requests)
            check_subscription(asked)
            for name in asked.topics:
                await self._node.admin.find_topic(name, deadline_of(context), auto_create=True)
            # Left to the first write, the headers may be in flight when the stream fails. gRPC then tries to send
            # them again with the status, sends neither, and the client waits for ever.
            await context.send_initial_metadata(())
            await Subscription(self._node, self._router, self._calls, asked).run(requests, context.write)
        finally:
            self._subscriptions -= 1


async def _first_message(requests: AsyncIterator[pb.SubscribeRequest]) -> pb.Subscription:
    try:
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            first = await anext(requests, None)
    except TimeoutError:
        first = None
    if first is None or not first.HasField("subscription"):
        raise Fault(Code.INVALID_ARGUMENT, "the stream did not begin with a subscription: send one first, then acks")
    return first.subscription
