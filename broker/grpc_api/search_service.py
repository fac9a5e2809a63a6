"""`skidway.v1.SearchService`."""

from __future__ import annotations

from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, deadline_of, handler
from skidway.v1 import search_pb2 as pb


class SearchServicer(Servicer):
    @handler
    async def Search(self, request: pb.SearchRequest, context: Context) -> pb.SearchResponse:
        return await self.operations.records.search(caller_of(context), request, deadline_of(context))
