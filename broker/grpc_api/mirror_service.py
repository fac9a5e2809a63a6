"""`skidway.v1.MirrorService`."""

from __future__ import annotations

from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, deadline_of, handler
from skidway.v1 import mirror_pb2 as pb


class MirrorServicer(Servicer):
    @handler
    async def MirrorTopic(self, request: pb.MirrorTopicRequest, context: Context) -> pb.MirrorTopicResponse:
        return await self.operations.mirrors.mirror_topic(caller_of(context), request, deadline_of(context))

    @handler
    async def MirrorCommits(self, request: pb.MirrorCommitsRequest, context: Context) -> pb.MirrorCommitsResponse:
        return await self.operations.mirrors.commit(caller_of(context), request, deadline_of(context))

    @handler
    async def PromoteTopic(self, request: pb.PromoteTopicRequest, context: Context) -> pb.PromoteTopicResponse:
        return await self.operations.mirrors.promote(caller_of(context), request, deadline_of(context))
