"""`skidway.v1.BrokerService`."""

from __future__ import annotations

from collections.abc import AsyncIterator

from skidway.broker.front_end.streams import fetch_stream, produce_stream
from skidway.broker.grpc_api.calls import (
    Context,
    Servicer,
    caller_of,
    deadline_of,
    handler,
)
from skidway.broker.operations import (
    Pacer,
    broker_messages,
    check_count,
    describe_topic_in,
    encode_fetched,
    paced,
)
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Fault


class BrokerServicer(Servicer):
    @handler
    async def Produce(self, request: pb.ProduceRequest, context: Context) -> pb.ProduceResponse:
        return await self.operations.records.produce_records(
            caller_of(context), request, deadline_of(context, request.timeout_ms or 30_000)
        )

    @handler
    async def Fetch(self, request: pb.FetchRequest, context: Context) -> pb.FetchResponse:
        return await self.operations.records.fetch_records(caller_of(context), request, deadline_of(context))

    @handler
    async def ProduceStream(self, requests: AsyncIterator[pb.ProduceStreamRequest], context: Context) -> None:
        await _begin(context)
        await produce_stream(self.operations, caller_of(context), requests, context.write)

    @handler
    async def FetchStream(self, requests: AsyncIterator[pb.FetchStreamRequest], context: Context) -> None:
        await _begin(context)
        await fetch_stream(self.operations, caller_of(context), requests, encode_fetched, context.write)

    @handler
    async def Metadata(self, request: pb.MetadataRequest, context: Context) -> pb.MetadataResponse:
        check_count(len(request.topics), "topics")
        broker = self.operations.this_broker
        metadata = await self.operations.topics.metadata(
            caller_of(context), request.topics, deadline_of(context), auto_create=request.auto_create
        )
        response = pb.MetadataResponse(
            cluster_id=metadata.cluster_id,
            node_id=broker.config.node_id,
            version=metadata.version,
            brokers=broker_messages(metadata.brokers, broker.config),
            direct_port=broker.direct_port,
        )
        described, pacer = 0, Pacer()
        async for name in paced(request.topics, pacer):
            topic = metadata.topics[name]
            if isinstance(topic, Fault):
                response.topics.add(name=name, error=topic.to_proto())
                continue
            described += len(topic.partitions)
            check_count(described, "partitions")
            await describe_topic_in(response.topics.add(), topic, pacer)
        return response

    @handler
    async def ListOffsets(self, request: pb.ListOffsetsRequest, context: Context) -> pb.ListOffsetsResponse:
        return await self.operations.records.list_offsets(caller_of(context), request, deadline_of(context))

    @handler
    async def CreateProducer(self, request: pb.CreateProducerRequest, context: Context) -> pb.CreateProducerResponse:
        producer_id = await self.operations.records.create_producer_id(caller_of(context), deadline_of(context))
        return pb.CreateProducerResponse(producer_id=producer_id)


async def _begin(context: Context) -> None:
    # Left to the first reply, this could be under way when the stream is aborted, and gRPC would send no status.
    await context.send_initial_metadata(())
