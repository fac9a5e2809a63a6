"""`ProduceStream` and `FetchStream`, whichever port carries them. A stream's replies are sent one at a time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

from skidway.broker.operations import (
    MAX_FETCH_BYTES,
    MAX_WAIT,
    Batch,
    Caller,
    FetchDeadline,
    Fetched,
    Operations,
    Pacer,
    StreamTasks,
    Write,
    acks_from,
    check_count,
    check_not_negative,
    claim_from,
    error_message,
    is_committed,
    paced_map,
    position_from,
    settle,
)
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import Bytes

DEFAULT_TIMEOUT = 30.0
MAX_TIMEOUT = 300.0
MAX_WAITING_REQUESTS = 64
"""On one `ProduceStream`. Beyond it the broker stops reading, and flow control holds the producer back."""

_COPIED_BYTES_PER_ITEM = 64 * 1024
_STREAM_FETCH_BYTES = 3 * 1024 * 1024

_Encoded = TypeVar("_Encoded")


async def produce_stream(
    operations: Operations,
    caller: Caller,
    requests: AsyncIterator[pb.ProduceStreamRequest],
    send: Callable[[pb.ProduceStreamResponse], Awaitable[None]],
    beside: Callable[[], Sequence[Bytes]] | None = None,
) -> None:
    """`beside` gives the batches of the last request, if they travel outside its message."""
    records, now = operations.records, operations.this_broker.now
    room, writing = asyncio.Semaphore(MAX_WAITING_REQUESTS), asyncio.Lock()

    async def answer(request_id: int, writes: list[Write], deadline: float) -> None:
        await settle(writes, deadline)
        response = pb.ProduceStreamResponse(request_id=request_id)
        pacer = Pacer()
        for write in writes:
            if pacer.spend():
                await pacer.give_way()
            result = response.results.add(base_offset=write.base_offset, error=error_message(write.fault))
            if write.append_time_ms is not None:
                result.append_time_ms = write.append_time_ms
        async with writing:
            await send(response)
        for _ in range(_places(writes)):
            room.release()

    async with StreamTasks() as replies:
        async for request in requests:
            check_not_negative(request, "timeout_ms")
            check_count(len(request.batches), "batches")
            deadline = now() + min(request.timeout_ms / 1000 or DEFAULT_TIMEOUT, MAX_TIMEOUT)
            batches = await _batches_of(request, beside and beside())
            acks, leader_only = acks_from(request.acks), request.leader_only
            if request.mirror_ranges:
                writes = await operations.mirrors.write(
                    caller, batches, request.mirror_ranges, deadline, leader_only=leader_only
                )
            else:
                writes = await records.produce_batches(
                    caller, batches, acks, deadline, leader_only=leader_only, claim=claim_from(request)
                )
            replies.create_task(answer(request.request_id, writes, deadline))
            del request, batches  # It may be long until the next.
            for _ in range(_places(writes)):
                await room.acquire()


async def fetch_stream(
    operations: Operations,
    caller: Caller,
    requests: AsyncIterator[pb.FetchStreamRequest],
    encode: Callable[[int, Sequence[Fetched]], Awaitable[_Encoded]],
    send: Callable[[_Encoded], Awaitable[None]],
) -> None:
    records, now = operations.records, operations.this_broker.now

    async def answer(request: pb.FetchStreamRequest, deadline: FetchDeadline) -> None:
        max_bytes = min(request.max_bytes or _STREAM_FETCH_BYTES, MAX_FETCH_BYTES)
        each, committed = request.partition_max_bytes or max_bytes, is_committed(request.isolation)
        positions = await paced_map(lambda position: position_from(position, each, committed), request.positions)
        results = await records.fetch_batches(
            caller, positions, request.min_bytes, max_bytes, deadline, leader_only=request.leader_only
        )
        response = await encode(request.request_id, results)
        del positions, results  # The client may be slow to read.
        await send(response)

    async with StreamTasks() as replies:
        current: tuple[asyncio.Task[None], FetchDeadline] | None = None
        async for request in requests:
            if current is not None and not current[0].done():
                current[1].expire()
                await asyncio.wait([current[0]])
            check_not_negative(request, "min_bytes", "max_wait_ms", "max_bytes", "partition_max_bytes")
            check_count(len(request.positions), "positions")
            deadline = FetchDeadline(now() + min(request.max_wait_ms / 1000, MAX_WAIT))
            current = (replies.create_task(answer(request, deadline)), deadline)


async def _batches_of(request: pb.ProduceStreamRequest, beside: Sequence[Bytes] | None) -> list[Batch]:
    batches, pacer = [], Pacer()
    for index, sent in enumerate(request.batches):
        batches.append(Batch(sent.topic, sent.partition, sent.batch if beside is None else bytes(beside[index])))
        if pacer.spend(1 + len(batches[-1].data) // _COPIED_BYTES_PER_ITEM):
            await pacer.give_way()
    return batches


def _places(writes: list[Write]) -> int:
    """A request with very many batches counts as several, since each batch is remembered until it is answered."""
    return 1 + len(writes) // 1024
