"""`skidway.v1.GroupService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from skidway.broker.gateway import Gateway
from skidway.broker.grpc_api.calls import DEFAULT_TIMEOUT, Context, deadline_of, handler
from skidway.broker.node.node import Node
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault


class GroupServicer:
    def __init__(self, node: Node, gateway: Gateway) -> None:
        self._node = node
        self._groups = gateway.groups
        self._subscriptions = gateway.subscriptions

    @handler
    async def Heartbeat(self, request: pb.HeartbeatRequest, context: Context) -> pb.HeartbeatResponse:
        return await self._groups.heartbeat(request, deadline_of(context))

    @handler
    async def Commit(self, request: pb.CommitRequest, context: Context) -> pb.CommitResponse:
        return await self._groups.commit(request, deadline_of(context))

    @handler
    async def ListCommits(self, request: pb.ListCommitsRequest, context: Context) -> pb.ListCommitsResponse:
        return await self._groups.list_commits(request, deadline_of(context))

    @handler
    async def Subscribe(self, requests: AsyncIterator[pb.SubscribeRequest], context: Context) -> None:
        async def send_headers() -> None:
            # Left to the first write, the headers may be in flight when the stream fails. gRPC then tries to send
            # them again with the status, sends neither, and the client waits for ever.
            await context.send_initial_metadata(())

        asked = await _first_message(requests)
        await self._subscriptions.serve(asked, requests, context.write, deadline_of(context), send_headers)


async def _first_message(requests: AsyncIterator[pb.SubscribeRequest]) -> pb.Subscription:
    try:
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            first = await anext(requests, None)
    except TimeoutError:
        first = None
    if first is None or not first.HasField("subscription"):
        raise Fault(Code.INVALID_ARGUMENT, "the stream did not begin with a subscription: send one first, then acks")
    return first.subscription
