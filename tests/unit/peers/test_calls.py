"""Requests and replies over gRPC keep the promises of `Network` and `Stream`, whatever the other end does."""

import asyncio
from contextlib import asynccontextmanager, closing

import grpc
import pytest

from skidway.broker.node import rpc
from skidway.broker.peers import calls
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault
from skidway.wire.status import fault_trailers


@asynccontextmanager
async def channel_to(method, behaviour):
    """`behaviour(requests, context)` writes bytes, and serves a unary call as a stream of one."""
    handler = grpc.stream_stream_rpc_method_handler(behaviour, method.request_type.FromString)
    service = grpc.method_handlers_generic_handler(f"skidway.v1.{method.service}", {method.name: handler})
    server = grpc.aio.server(handlers=[service])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel, server
    finally:
        await server.stop(None)


async def refuse(requests, context):
    await anext(requests)
    status = grpc.StatusCode.UNAVAILABLE
    fault = Fault(Code.NOT_LEADER, "ask node 2")
    await context.abort(status, fault.message, fault_trailers(fault, fault.message, status.value[0]))


async def fail_without_a_fault(requests, context):
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, "too old")


async def send_garbage(requests, context):
    await context.write(b"\xff")


async def hang(requests, context):
    await asyncio.Event().wait()


async def call(channel):
    await calls.call(channel, rpc.FETCH_STREAM, pb.FetchStreamRequest(), 30)


async def exchange(channel):
    with closing(await calls.open_stream(channel, rpc.FETCH_STREAM)) as stream:
        await stream.send(pb.FetchStreamRequest())
        await stream.receive()


@pytest.mark.parametrize("ask", [call, exchange])
def test_a_refusal_arrives_as_its_fault(ask):
    async def main():
        async with channel_to(rpc.FETCH_STREAM, refuse) as (channel, _):
            with pytest.raises(Fault, match="ask node 2") as caught:
                await ask(channel)
        assert caught.value.code is Code.NOT_LEADER

    asyncio.run(main())


@pytest.mark.parametrize("ask", [call, exchange])
@pytest.mark.parametrize("behaviour", [fail_without_a_fault, send_garbage])
def test_any_other_failure_is_a_connection_error(ask, behaviour):
    async def main():
        async with channel_to(rpc.FETCH_STREAM, behaviour) as (channel, _):
            with pytest.raises(ConnectionError):
                await ask(channel)

    asyncio.run(main())


@pytest.mark.parametrize("ask", [call, exchange])
@pytest.mark.parametrize("ending", ["channel closed", "task cancelled"])
def test_only_a_task_that_was_cancelled_sees_a_cancellation(ask, ending):
    async def main():
        reached = asyncio.Event()

        async def note_and_hang(requests, context):
            await anext(requests)
            reached.set()
            await hang(requests, context)

        async with channel_to(rpc.FETCH_STREAM, note_and_hang) as (channel, _):
            task = asyncio.create_task(ask(channel))
            await reached.wait()
            if ending == "channel closed":
                await channel.close()
            else:
                task.cancel()
            with pytest.raises(ConnectionError if ending == "channel closed" else asyncio.CancelledError):
                await task

    asyncio.run(main())


def test_a_call_ends_at_its_deadline():
    async def main():
        async with channel_to(rpc.FETCH_STREAM, hang) as (channel, _):
            with pytest.raises(ConnectionError):
                await calls.call(channel, rpc.FETCH_STREAM, pb.FetchStreamRequest(), 0.01)

    asyncio.run(main())


def test_no_stream_opens_to_a_node_that_is_down():
    async def main():
        async with channel_to(rpc.FETCH_STREAM, hang) as (channel, server):
            await server.stop(None)
            with pytest.raises(ConnectionError):
                await calls.open_stream(channel, rpc.FETCH_STREAM)

    asyncio.run(main())


def test_several_requests_and_replies_can_be_in_flight():
    async def answer_three_at_once(requests, context):
        for request in [await anext(requests) for _ in range(3)]:
            await context.write(pb.FetchStreamResponse(request_id=request.request_id).SerializeToString())

    async def main():
        async with channel_to(rpc.FETCH_STREAM, answer_three_at_once) as (channel, _):
            with closing(await calls.open_stream(channel, rpc.FETCH_STREAM)) as stream:
                for number in range(3):
                    await stream.send(pb.FetchStreamRequest(request_id=number))
                assert [(await stream.receive()).request_id for _ in range(3)] == [0, 1, 2]
                with pytest.raises(ConnectionError, match="ended the stream"):
                    await stream.receive()

    asyncio.run(main())
