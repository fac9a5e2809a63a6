"""`skidway.internal.v1.PeerService` and `skidway.v1.ReplicationService`, which other nodes call."""

from __future__ import annotations

from collections.abc import AsyncIterator

from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, handler
from skidway.internal.v1 import peer_pb2
from skidway.v1 import replication_pb2


class PeerServicer(Servicer):
    @handler
    async def Link(self, requests: AsyncIterator[peer_pb2.LinkRequest], context: Context) -> peer_pb2.LinkResponse:
        await self.operations.nodes.link(caller_of(context), requests)
        return peer_pb2.LinkResponse()

    @handler
    async def Replicate(self, requests: AsyncIterator[replication_pb2.ReplicateRequest], context: Context) -> None:
        await self.operations.nodes.replicate(caller_of(context), requests, lambda reply: context.write(reply.encode()))
