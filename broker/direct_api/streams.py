"""The three streams of the direct port: from frames to the operations' values, and back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from google.protobuf.message import Message

from skidway.broker.direct_api.connection import Connection
from skidway.broker.front_end.decoding import RequestDecoder
from skidway.broker.front_end.streams import fetch_stream, produce_stream
from skidway.broker.operations import Caller, Fetched, Operations, ReplicateReply, add_fetched, paced
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import replication_pb2
from skidway.wire.batch import Bytes
from skidway.wire.direct.frames import Kind
from skidway.wire.errors import Code, Fault


class Stream:
    """Gives a request, or writes a reply, only while the login holds."""

    def __init__(self, operations: Operations, connection: Connection, caller: Caller, request: type[Message]) -> None:
        self.operations = operations
        self.caller = caller
        self._connection = connection
        self._decoder = RequestDecoder(request.DESCRIPTOR, operations.this_broker.compute)  # type: ignore[arg-type]
        self._batches: Sequence[Bytes] = ()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        frame = await self._connection.read()
        if frame.kind is not Kind.MESSAGE:
            raise Fault(Code.INVALID_ARGUMENT, f"a frame is a {frame.kind.name}: after the greeting, send only MESSAGE")
        if self.operations.logins.required:
            await self.operations.logins.confirm(self.caller)
        request = await self._decoder.decode(frame.message)
        expected = len(request.batches) if isinstance(request, pb.ProduceStreamRequest) else 0
        if len(frame.batches) != expected:
            raise Fault(Code.INVALID_ARGUMENT, f"a frame has {len(frame.batches)} batches, and its message {expected}")
        self._batches = frame.batches
        return request

    def take_batches(self) -> Sequence[Bytes]:
        batches, self._batches = self._batches, ()
        return batches

    async def write(self, reply: Message, batches: Sequence[Bytes] = ()) -> None:
        if self.operations.logins.required:
            await self.operations.logins.confirm(self.caller)
        await self._connection.reply(Kind.MESSAGE, reply.SerializeToString(), batches)


async def _produce(stream: Stream) -> None:
    await produce_stream(stream.operations, stream.caller, stream, stream.write, stream.take_batches)


async def _fetch(stream: Stream) -> None:
    await fetch_stream(stream.operations, stream.caller, stream, _fetched, lambda reply: stream.write(*reply))


async def _fetched(request_id: int, results: Sequence[Fetched]) -> tuple[Message, list[Bytes]]:
    response = pb.FetchStreamResponse(request_id=request_id)
    async for fetched in paced(results):
        add_fetched(response, fetched, with_batches=False)
    return response, [fetched.batches for fetched in results]


async def _replicate(stream: Stream) -> None:
    def write(reply: ReplicateReply) -> Awaitable[None]:
        return stream.write(*reply)

    await stream.operations.nodes.replicate(stream.caller, stream, write)


METHODS: dict[str, tuple[type[Message], Callable[[Stream], Awaitable[None]]]] = {
    "ProduceStream": (pb.ProduceStreamRequest, _produce),
    "FetchStream": (pb.FetchStreamRequest, _fetch),
    "Replicate": (replication_pb2.ReplicateRequest, _replicate),
}
