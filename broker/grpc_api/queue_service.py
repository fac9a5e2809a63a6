"""`skidway.v1.QueueService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from skidway.broker.front_end.streams import DEFAULT_TIMEOUT
from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, deadline_of, handler
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault


class QueueServicer(Servicer):
    @handler
    async def Take(self, request: pb.TakeRequest, context: Context) -> pb.TakeResponse:
        return await self.operations.queues.take(caller_of(context), request, deadline_of(context))

    @handler
    async def Settle(self, request: pb.SettleRequest, context: Context) -> pb.SettleResponse:
        return await self.operations.queues.settle(caller_of(context), request, deadline_of(context))

    @handler
    async def Work(self, requests: AsyncIterator[pb.WorkRequest], context: Context) -> None:
        first = await _first_message(requests)
        send_headers = partial(context.send_initial_metadata, ())  # As for Subscribe, which says why.
        deadline = deadline_of(context, int(DEFAULT_TIMEOUT * 1000))
        await self.operations.queues.work(caller_of(context), first, requests, context.write, deadline, send_headers)

    @handler
    async def CreateQueue(self, request: pb.CreateQueueRequest, context: Context) -> pb.CreateQueueResponse:
        return await self.operations.queues.create(caller_of(context), request, deadline_of(context))

    @handler
    async def ListQueues(self, request: pb.ListQueuesRequest, context: Context) -> pb.ListQueuesResponse:
        return await self.operations.queues.list_queues(caller_of(context), request, deadline_of(context))

    @handler
    async def DescribeQueue(self, request: pb.DescribeQueueRequest, context: Context) -> pb.DescribeQueueResponse:
        return await self.operations.queues.describe(caller_of(context), request, deadline_of(context))

    @handler
    async def AlterQueue(self, request: pb.AlterQueueRequest, context: Context) -> pb.AlterQueueResponse:
        return await self.operations.queues.alter(caller_of(context), request, deadline_of(context))

    @handler
    async def RedriveQueue(self, request: pb.RedriveQueueRequest, context: Context) -> pb.RedriveQueueResponse:
        return await self.operations.queues.redrive(caller_of(context), request, deadline_of(context))

    @handler
    async def DeleteQueue(self, request: pb.DeleteQueueRequest, context: Context) -> pb.DeleteQueueResponse:
        return await self.operations.queues.delete(caller_of(context), request, deadline_of(context))

    @handler
    async def ExportQueue(self, request: pb.ExportQueueRequest, context: Context) -> pb.ExportQueueResponse:
        return await self.operations.queues.export(caller_of(context), request, deadline_of(context))


async def _first_message(requests: AsyncIterator[pb.WorkRequest]) -> pb.WorkRequest:
    try:
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            first = await anext(requests, None)
    except TimeoutError:
        first = None
    if first is None or not first.HasField("worker"):
        raise Fault(
            Code.INVALID_ARGUMENT, "the stream did not begin with `worker`: name the queue in the first request"
        )
    return first
