"""`skidway.v1.BrokerService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Self

from skidway.broker.gateway import Gateway, messages
from skidway.broker.gateway.forwarding.partitions import Batch, OffsetQuery
from skidway.broker.gateway.limits import MAX_WAIT, check_not_negative
from skidway.broker.grpc_api import convert
from skidway.broker.grpc_api.calls import DEFAULT_TIMEOUT, MAX_TIMEOUT, Context, deadline_of, handler
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import MAX_FETCH_BYTES, Patience, Position
from skidway.broker.node.writes import Write, settle
from skidway.coordinator.controller.topics import MAX_PARTITIONS
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_WAITING_REQUESTS = 64
"""On one `ProduceStream`. Beyond it the broker stops reading, and gRPC's flow control holds the producer back."""

_STREAM_FETCH_BYTES = 3 * 1024 * 1024


class BrokerServicer:
    def __init__(self, node: Node, gateway: Gateway) -> None:
        self._node = node
        self._router = gateway.partitions
        self._records = gateway.records

    @handler
    async def Produce(self, request: pb.ProduceRequest, context: Context) -> pb.ProduceResponse:
        return await self._records.produce(request, deadline_of(context, request.timeout_ms or 30_000))

    @handler
    async def Fetch(self, request: pb.FetchRequest, context: Context) -> pb.FetchResponse:
        return await self._records.fetch(request, deadline_of(context))

    @handler
    async def ProduceStream(self, requests: AsyncIterator[pb.ProduceStreamRequest], context: Context) -> None:
        room, writing = asyncio.Semaphore(MAX_WAITING_REQUESTS), asyncio.Lock()

        async def answer(request_id: int, writes: list[Write], deadline: float) -> None:
            await settle(writes, deadline)
            response = pb.ProduceStreamResponse(request_id=request_id)
            for write in writes:
                response.results.add(base_offset=write.base_offset, error=messages.error_message(write.fault))
            async with writing:
                await context.write(response)
            room.release()

        async with _Replies(context) as replies:
            async for request in requests:
                check_not_negative(request, "timeout_ms")
                _check_count(len(request.batches), "batches")
                deadline = self._node.env.now() + min(request.timeout_ms / 1000 or DEFAULT_TIMEOUT, MAX_TIMEOUT)
                batches = [Batch(sent.topic, sent.partition, sent.batch) for sent in request.batches]
                acks = messages.acks_from(request.acks)
                writes = await self._router.produce(batches, acks, deadline, leader_only=request.leader_only)
                replies.create_task(answer(request.request_id, writes, deadline))
                await room.acquire()

    @handler
    async def FetchStream(self, requests: AsyncIterator[pb.FetchStreamRequest], context: Context) -> None:
        async def answer(request: pb.FetchStreamRequest, patience: Patience) -> None:
            max_bytes = min(request.max_bytes or _STREAM_FETCH_BYTES, MAX_FETCH_BYTES)
            each = request.partition_max_bytes or max_bytes
            positions = [Position(p.topic, p.partition, p.offset, each, p.topic_id) for p in request.positions]
            response = pb.FetchStreamResponse(request_id=request.request_id)
            for fetched in await self._router.fetch(
                positions, request.min_bytes, max_bytes, patience, leader_only=request.leader_only
            ):
                response.results.add(
                    batches=fetched.batches,
                    high_watermark=fetched.high_watermark,
                    log_start_offset=fetched.log_start_offset,
                    error=messages.error_message(fetched.fault),
                )
            await context.write(response)

        async with _Replies(context) as replies:
            current: tuple[asyncio.Task[None], Patience] | None = None
            async for request in requests:
                if current is not None and not current[0].done():
                    current[1].give_up()
                    await asyncio.wait([current[0]])
                check_not_negative(request, "min_bytes", "max_wait_ms", "max_bytes", "partition_max_bytes")
                _check_count(len(request.positions), "positions")
                patience = Patience(self._node.env.now() + min(request.max_wait_ms / 1000, MAX_WAIT))
                current = (replies.create_task(answer(request, patience)), patience)

    @handler
    async def Metadata(self, request: pb.MetadataRequest, context: Context) -> pb.MetadataResponse:
        _check_count(len(request.topics), "topics")
        node, deadline = self._node, deadline_of(context)
        await node.admin.joined(deadline)
        faults: dict[str, Fault] = {}
        for name in request.topics:
            try:
                await node.admin.find_topic(name, deadline, auto_create=request.auto_create)
            except Fault as fault:
                faults[name] = fault
        image = node.image  # One image for the whole answer, so that it matches its version.
        response = pb.MetadataResponse(
            cluster_id=image.cluster_id,
            node_id=node.node_id,
            version=image.version,
            brokers=convert.broker_messages(node),
        )
        described = 0
        for name in request.topics:
            try:
                topic = image.topic(name)
            except Fault as fault:
                response.topics.add(name=name, error=faults.get(name, fault).to_proto())
                continue
            described += len(topic.partitions)
            _check_count(described, "partitions")
            response.topics.append(convert.topic_message(topic))
        return response

    @handler
    async def ListOffsets(self, request: pb.ListOffsetsRequest, context: Context) -> pb.ListOffsetsResponse:
        _check_count(len(request.queries), "queries")
        await self._node.admin.joined(deadline_of(context))
        queries = [
            OffsetQuery(q.topic, q.partition, q.timestamp_ms if q.HasField("timestamp_ms") else None)
            for q in request.queries
        ]
        found = await self._router.list_offsets(queries, leader_only=request.leader_only)
        return pb.ListOffsetsResponse(results=map(messages.offsets_message, found))

    @handler
    async def CreateProducer(self, request: pb.CreateProducerRequest, context: Context) -> pb.CreateProducerResponse:
        return pb.CreateProducerResponse(producer_id=await self._node.admin.new_producer_id(deadline_of(context)))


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


def _check_count(count: int, what: str) -> None:
    if count > MAX_PARTITIONS:
        raise Fault(Code.LIMIT_EXCEEDED, f"the request covers {count} {what}: ask for at most {MAX_PARTITIONS} at once")
