"""Requests and replies over a gRPC channel.

No gRPC exception leaves this module. The other node's refusal becomes its `Fault`, and every other failure becomes a
`ConnectionError`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Generic

import grpc
from google.protobuf.message import DecodeError

from skidway.broker.node.rpc import Method, Reply, Request
from skidway.wire.fields import serialize
from skidway.wire.status import fault_in

_State = grpc.ChannelConnectivity


async def call(channel: grpc.aio.Channel, method: Method[Request, Reply], request: Request, timeout: float) -> Reply:
    with _translating_errors():
        data: bytes = await channel.unary_unary(_path(method), serialize, None)(request, timeout=timeout)
    return _decode(method, data)


async def open_stream(channel: grpc.aio.Channel, method: Method[Request, Reply]) -> GrpcStream[Request, Reply]:
    with _translating_errors():
        while (state := channel.get_state(try_to_connect=True)) is not _State.READY:
            if state in (_State.TRANSIENT_FAILURE, _State.SHUTDOWN):
                raise ConnectionError("the node cannot be reached")
            await channel.wait_for_state_change(state)
        return GrpcStream(channel.stream_stream(_path(method), serialize, None)(), method)


class GrpcStream(Generic[Request, Reply]):
    def __init__(self, opened: grpc.aio.StreamStreamCall[Any, Any], method: Method[Request, Reply]) -> None:
        self._call = opened
        self._method = method

    async def send(self, request: Request) -> None:
        with _translating_errors():
            await self._call.write(request)

    async def receive(self) -> Reply:
        with _translating_errors():
            data = await self._call.read()
        if not isinstance(data, bytes):
            raise ConnectionError("the node ended the stream")
        return _decode(self._method, data)

    def close(self) -> None:
        self._call.cancel()


def _path(method: Method[Any, Any]) -> str:
    return f"/{method.package}.{method.service}/{method.name}"


def _decode(method: Method[Any, Reply], data: bytes) -> Reply:
    try:
        return method.decode_reply(data)
    except (ValueError, IndexError, DecodeError) as error:
        raise ConnectionError(f"the reply to {method.name} is malformed: {error}") from None


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise fault_in(error.trailing_metadata()) or ConnectionError(error.details()) from None
    except (grpc.aio.BaseError, asyncio.InvalidStateError) as error:
        raise ConnectionError(str(error)) from None
    except asyncio.CancelledError:
        # gRPC also raises this for a call whose channel was closed, though nobody has cancelled the task.
        if (task := asyncio.current_task()) is not None and task.cancelling():
            raise
        raise ConnectionError("the channel was closed") from None
