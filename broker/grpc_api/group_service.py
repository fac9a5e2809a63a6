"""`skidway.v1.GroupService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from skidway.broker.front_end.streams import DEFAULT_TIMEOUT
from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, deadline_of, handler
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault


class GroupServicer(Servicer):
    @handler
    async def Heartbeat(self, request: pb.HeartbeatRequest, context: Context) -> pb.HeartbeatResponse:
        return await self.operations.groups.heartbeat(caller_of(context), request, deadline_of(context))

    @handler
    async def Commit(self, request: pb.CommitRequest, context: Context) -> pb.CommitResponse:
        return await self.operations.groups.commit(caller_of(context), request, deadline_of(context))

    @handler
    async def ListCommits(self, request: pb.ListCommitsRequest, context: Context) -> pb.ListCommitsResponse:
        return await self.operations.groups.list_commits(caller_of(context), request, deadline_of(context))

    @handler
    async def Subscribe(self, requests: AsyncIterator[pb.SubscribeRequest], context: Context) -> None:
        async def send_headers() -> None:
            # Left to the first write, the headers may be in flight when the stream fails. gRPC then tries to send
            # them again with the status, sends neither, and the client waits for ever.
            await context.send_initial_metadata(())

        asked = await _first_message(requests)
        await self.operations.groups.subscribe(
            caller_of(context), asked, requests, context.write, deadline_of(context), send_headers
        )


async def _first_message(requests: AsyncIterator[pb.SubscribeRequest]) -> pb.Subscription:
    try:
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            first = await anext(requests, None)
    except TimeoutError:
        first = None
    if first is None or not first.HasField("subscription"):
        raise Fault(Code.INVALID_ARGUMENT, "the stream did not begin with a subscription: send one first, then acks")
    return first.subscription
