"""`skidway.v1.BrokerService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Self

from skidway.broker.grpc_api.calls import (
    DEFAULT_TIMEOUT,
    MAX_TIMEOUT,
    Context,
    Servicer,
    caller_of,
    deadline_of,
    handler,
)
from skidway.broker.operations import (
    MAX_FETCH_BYTES,
    MAX_WAIT,
    Batch,
    Pacer,
    Patience,
    Write,
    acks_from,
    broker_messages,
    check_count,
    check_not_negative,
    describe_topic_in,
    encode_fetched,
    error_message,
    paced,
    paced_map,
    position_from,
    settle,
)
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Fault

MAX_WAITING_REQUESTS = 64
"""On one `ProduceStream`. Beyond it the broker stops reading, and gRPC's flow control holds the producer back."""

_COPIED_BYTES_PER_ITEM = 64 * 1024
_STREAM_FETCH_BYTES = 3 * 1024 * 1024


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
        caller, records, now = caller_of(context), self.operations.records, self.operations.this_broker.now
        room, writing = asyncio.Semaphore(MAX_WAITING_REQUESTS), asyncio.Lock()

        async def answer(request_id: int, writes: list[Write], deadline: float) -> None:
            await settle(writes, deadline)
            response = pb.ProduceStreamResponse(request_id=request_id)
            pacer = Pacer()
            for write in writes:
                if pacer.spend():
                    await pacer.give_way()
                response.results.add(base_offset=write.base_offset, error=error_message(write.fault))
            async with writing:
                await context.write(response)
            for _ in range(_places(writes)):
                room.release()

        async with _Replies(context) as replies:
            async for request in requests:
                check_not_negative(request, "timeout_ms")
                check_count(len(request.batches), "batches")
                deadline = now() + min(request.timeout_ms / 1000 or DEFAULT_TIMEOUT, MAX_TIMEOUT)
                batches = await _batches_of(request)
                acks = acks_from(request.acks)
                writes = await records.produce_batches(caller, batches, acks, deadline, leader_only=request.leader_only)
                replies.create_task(answer(request.request_id, writes, deadline))
                del request, batches  # It may be long until the next.
                for _ in range(_places(writes)):
                    await room.acquire()

    @handler
    async def FetchStream(self, requests: AsyncIterator[pb.FetchStreamRequest], context: Context) -> None:
        caller, records, now = caller_of(context), self.operations.records, self.operations.this_broker.now

        async def answer(request: pb.FetchStreamRequest, deadline: Patience) -> None:
            max_bytes = min(request.max_bytes or _STREAM_FETCH_BYTES, MAX_FETCH_BYTES)
            each = request.partition_max_bytes or max_bytes
            positions = await paced_map(lambda position: position_from(position, each), request.positions)
            results = await records.fetch_batches(
                caller, positions, request.min_bytes, max_bytes, deadline, leader_only=request.leader_only
            )
            response = await encode_fetched(request.request_id, results)
            del positions, results  # The client may be slow to read.
            await context.write(response)

        async with _Replies(context) as replies:
            current: tuple[asyncio.Task[None], Patience] | None = None
            async for request in requests:
                if current is not None and not current[0].done():
                    current[1].give_up()
                    await asyncio.wait([current[0]])
                check_not_negative(request, "min_bytes", "max_wait_ms", "max_bytes", "partition_max_bytes")
                check_count(len(request.positions), "positions")
                deadline = Patience(now() + min(request.max_wait_ms / 1000, MAX_WAIT))
                current = (replies.create_task(answer(request, deadline)), deadline)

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


async def _batches_of(request: pb.ProduceStreamRequest) -> list[Batch]:
    batches, pacer = [], Pacer()
    for sent in request.batches:
        batches.append(Batch(sent.topic, sent.partition, sent.batch))
        if pacer.spend(1 + len(batches[-1].data) // _COPIED_BYTES_PER_ITEM):
            await pacer.give_way()
    return batches


def _places(writes: list[Write]) -> int:
    """A request with very many batches counts as several, since each batch is remembered until it is answered."""
    return 1 + len(writes) // 1024


class _Replies(asyncio.TaskGroup):
    """The tasks that answer one stream. A failure comes out as itself, not wrapped in a group."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    async def __aenter__(self) -> Self:
        # Left to the first reply, this could be under way when the stream is aborted, and gRPC would send no status.
        await self._context.send_initial_metadata(())
        return await super().__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        try:
            await super().__aexit__(*exception)  # type: ignore[arg-type]
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None
