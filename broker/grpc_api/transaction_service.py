"""`skidway.v1.TransactionService`, and `skidway.internal.v1.TransactionPeerService`, which other nodes call."""

from __future__ import annotations

from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, deadline_of, handler
from skidway.broker.operations import FIND_OWNERS, STAGE_OFFSETS, VERIFY, WRITE_MARKERS
from skidway.internal.v1 import transaction_peer_pb2 as peer_pb
from skidway.v1 import transaction_pb2 as pb


class TransactionServicer(Servicer):
    @handler
    async def InitTransactions(
        self, request: pb.InitTransactionsRequest, context: Context
    ) -> pb.InitTransactionsResponse:
        return await self.operations.transactions.init(caller_of(context), request, deadline_of(context))

    @handler
    async def CommitTransaction(
        self, request: pb.CommitTransactionRequest, context: Context
    ) -> pb.CommitTransactionResponse:
        return await self.operations.transactions.commit(caller_of(context), request, deadline_of(context))

    @handler
    async def AbortTransaction(
        self, request: pb.AbortTransactionRequest, context: Context
    ) -> pb.AbortTransactionResponse:
        return await self.operations.transactions.abort(caller_of(context), request, deadline_of(context))

    @handler
    async def ListTransactions(
        self, request: pb.ListTransactionsRequest, context: Context
    ) -> pb.ListTransactionsResponse:
        return await self.operations.transactions.list_ids(caller_of(context), request, deadline_of(context))

    @handler
    async def DescribeTransaction(
        self, request: pb.DescribeTransactionRequest, context: Context
    ) -> pb.DescribeTransactionResponse:
        return await self.operations.transactions.describe(caller_of(context), request, deadline_of(context))

    @handler
    async def ListOpenTransactions(
        self, request: pb.ListOpenTransactionsRequest, context: Context
    ) -> pb.ListOpenTransactionsResponse:
        return await self.operations.transactions.list_open(caller_of(context), request, deadline_of(context))

    @handler
    async def ForceAbort(self, request: pb.ForceAbortRequest, context: Context) -> pb.ForceAbortResponse:
        return await self.operations.transactions.force_abort(caller_of(context), request, deadline_of(context))


class TransactionPeerServicer(Servicer):
    @handler
    async def Verify(self, request: peer_pb.VerifyRequest, context: Context) -> peer_pb.VerifyResponse:
        return await self.operations.nodes.for_transaction(caller_of(context), VERIFY, request, deadline_of(context))

    @handler
    async def WriteMarkers(
        self, request: peer_pb.WriteMarkersRequest, context: Context
    ) -> peer_pb.WriteMarkersResponse:
        return await self.operations.nodes.for_transaction(
            caller_of(context), WRITE_MARKERS, request, deadline_of(context)
        )

    @handler
    async def StageOffsets(
        self, request: peer_pb.StageOffsetsRequest, context: Context
    ) -> peer_pb.StageOffsetsResponse:
        return await self.operations.nodes.for_transaction(
            caller_of(context), STAGE_OFFSETS, request, deadline_of(context)
        )

    @handler
    async def FindOwners(self, request: peer_pb.FindOwnersRequest, context: Context) -> peer_pb.FindOwnersResponse:
        return await self.operations.nodes.for_transaction(
            caller_of(context), FIND_OWNERS, request, deadline_of(context)
        )
