"""Stands between gRPC and the handlers: decodes each request, and counts requests and replies in the memory budget.

gRPC has received a request before anybody can see its size. So a unary request that does not fit is refused, and a
stream that has sent a large request is not read again until there is room. A reply is counted until gRPC has sent it.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any, Self, cast

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import Message

from skidway.broker.front_end.decoding import RequestDecoder
from skidway.broker.grpc_api.calls import Context, abort
from skidway.broker.grpc_api.capacity import Capacity
from skidway.broker.operations import SMALL_BYTES, Offload, Reservation
from skidway.wire.errors import Code, Fault
from skidway.wire.fields import serialize

_COPIES = 2
"""A request is held as it came and decoded. A reply is held by us and by gRPC."""
_UNCOUNTED_BYTES = 1024
"""A message of this size takes less than its call does, and calls are limited."""
_REVIEW_SECONDS = 0.25

_Behaviour = Callable[[Any, Any], Awaitable[Any]]


class BudgetedServer:
    """Stands in for a server while a service is added to it. Without a capacity, its calls are not counted."""

    def __init__(self, server: grpc.aio.Server, compute: Offload, capacity: Capacity | None) -> None:
        self._server: Any = server
        self._compute = compute
        self._capacity = capacity

    def add_generic_rpc_handlers(self, services: Iterable[Any]) -> None:
        for service in services:
            name, handlers = service.service_name(), {}
            for method in descriptor_pool.Default().FindServiceByName(name).methods:
                handler = service.service(SimpleNamespace(method=f"/{name}/{method.name}"))
                handlers[method.name] = self._wrap(handler, RequestDecoder(method.input_type, self._compute))
            self._server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(name, handlers),))

    def _wrap(self, handler: Any, decoder: RequestDecoder) -> Any:
        kind = "_".join("stream" if s else "unary" for s in (handler.request_streaming, handler.response_streaming))
        behaviour, capacity = getattr(handler, kind), self._capacity
        if capacity is None:
            run = partial(_uncounted_stream if handler.request_streaming else _uncounted_unary, behaviour, decoder)
        else:
            run = partial(_stream if handler.request_streaming else _unary, capacity, behaviour, decoder)
        return handler._replace(request_deserializer=None, response_serializer=serialize, **{kind: run})


async def _uncounted_unary(behaviour: _Behaviour, decoder: RequestDecoder, data: bytes, context: Context) -> Any:
    try:
        request = await decoder.decode(data)
    except Fault as fault:
        await abort(context, fault)
    return await behaviour(request, context)


async def _uncounted_stream(behaviour: _Behaviour, decoder: RequestDecoder, _: object, context: Context) -> Any:
    return await behaviour(_Requests(context, decoder), context)


async def _unary(
    capacity: Capacity, behaviour: _Behaviour, decoder: RequestDecoder, data: bytes, context: Context
) -> bytes:
    requests, size = capacity.memory.requests, _COPIES * len(data)
    try:
        with capacity.call(context):
            if not _admits_unary(capacity, size):
                raise requests.refusal(Code.LIMIT_EXCEEDED)
            with requests.reserve(size):
                reply = serialize(await behaviour(await decoder.decode(data), context))
    except Fault as fault:
        await abort(context, fault)
    if len(reply) > _UNCOUNTED_BYTES:
        sending = capacity.memory.replies.reserve(_COPIES * len(reply))
        sending.reclaim_with(partial(capacity.disconnect, context.peer()))
        context.add_done_callback(cast(Any, lambda _: sending.release()))  # The stubs want a class.
    return reply


def _admits_unary(capacity: Capacity, size: int) -> bool:
    """These can wait long for a leader, so they leave a quarter of the pool to the streams and the Kafka port."""
    pool = capacity.memory.requests
    if size <= SMALL_BYTES:
        return pool.has_room(size)
    return pool.used_bytes + size <= pool.limit_bytes * 3 // 4 or pool.used_bytes < pool.limit_bytes // 4


async def _stream(
    capacity: Capacity, behaviour: _Behaviour, decoder: RequestDecoder, _: object, context: Context
) -> Any:
    try:
        with capacity.call(context), capacity.memory.requests.reserve() as held:
            counted = _CountedContext(context, capacity, held)
            return await behaviour(_Requests(context, decoder, held, counted.watch_request), counted)
    except Fault as fault:
        await abort(context, fault)


class _Requests:
    """Unlike gRPC's own iterator, it does not keep the last request while it waits for the next.

    With `held`, a request is counted until the handler asks for the next, and `on_counted` is told of it.
    """

    def __init__(
        self,
        context: Context,
        decoder: RequestDecoder,
        held: Reservation | None = None,
        on_counted: Callable[[], None] = lambda: None,
    ) -> None:
        self._context = context
        self._decoder = decoder
        self._held = held
        self._on_counted = on_counted

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        held = self._held
        if held is not None and (last := held.size):
            held.resize(0)
            if not held.pool.has_room(last):
                await held.pool.wait_for_room(math.inf)
        data = await self._context.read()
        if not isinstance(data, bytes):
            raise StopAsyncIteration
        if held is not None and len(data) > _UNCOUNTED_BYTES:
            if held.pool.is_overrun and not held.pool.has_room(_COPIES * len(data)):
                raise held.pool.refusal(Code.OUTCOME_UNKNOWN)  # It ends the stream, where writes may be waiting.
            held.resize(_COPIES * len(data))
            self._on_counted()
        return await self._decoder.decode(data)


class _CountedContext:
    def __init__(self, context: Context, capacity: Capacity, request: Reservation) -> None:
        self._context = context
        self._request = request
        self._written = 0
        self._is_writing = self._is_watching = self._is_stalled = False
        self._replies = capacity.memory.replies
        self._disconnect = partial(capacity.disconnect, context.peer())

    async def write(self, reply: Message | bytes) -> None:
        data, self._is_writing = serialize(reply), True
        try:
            if len(data) <= _UNCOUNTED_BYTES:
                await self._context.write(data)
                return
            with self._replies.reserve((_COPIES + (data is not reply)) * len(data)) as sending:
                sending.reclaim_with(self._disconnect)
                await self._context.write(data)
        finally:
            self._written += 1
            self._is_writing = self._is_stalled = False
            self._request.keep()

    def watch_request(self) -> None:
        """A request can wait behind a reply that the client never reads, and its memory must then be taken back."""
        if not self._is_watching:
            self._is_watching = True
            asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._review, self._is_writing, self._written)

    def _review(self, was_writing: bool, written: int) -> None:
        self._is_watching = False
        if self._request.size:
            if was_writing and written == self._written and not self._is_stalled:
                self._is_stalled = True
                self._request.reclaim_with(self._disconnect)
            self.watch_request()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
