"""A silent direct port is given up only if gRPC shows that its broker is awake."""

import asyncio
import socket
from unittest.mock import AsyncMock

import pytest

from skidway.v1 import broker_pb2 as pb
from skidway.wire.direct import dialling
from skidway.wire.direct.frames import Kind, encode


async def ask(probe_result):
    """Of a broker that says nothing until it has been probed three times. `probe_result` may have it say something."""
    writers, probes = [], []

    def say(kind):
        writers[0].write(b"".join(encode(kind)))

    def welcome(_, writer):
        writers.append(writer)
        say(Kind.WELCOME)

    async def probe():
        probes.append(None)
        if len(probes) >= 3:
            say(Kind.MESSAGE)
            return False
        return probe_result(say)

    async with await asyncio.start_server(welcome, "127.0.0.1", 0) as server, asyncio.timeout(30):
        port = pb.DirectPort(port=server.sockets[0].getsockname()[1])  # With no host, that of gRPC is meant.
        stream = await dialling.dial(port, "127.0.0.1:1", pb.DirectHello(), None, probe)
        try:
            stream.send(pb.FetchStreamRequest())
            return await stream.receive()
        finally:
            stream.close()
            writers[0].close()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(dialling, "_SILENCE_SECONDS", 0.01)


def test_it_is_given_up_if_grpc_answers():
    with pytest.raises(ConnectionError):
        asyncio.run(ask(lambda say: True))


def test_it_is_kept_if_grpc_is_silent_too():
    assert asyncio.run(ask(lambda say: False)).kind is Kind.MESSAGE


def test_it_is_kept_if_the_broker_wakes_on_both_ports():
    assert asyncio.run(ask(lambda say: say(Kind.ALIVE) or True)).kind is Kind.MESSAGE


async def paired(probe):
    """A stream, and the socket at its other end."""
    near, far = socket.socketpair()
    far.setblocking(False)
    _, stream = await asyncio.get_running_loop().create_connection(lambda: dialling.DirectStream(probe), sock=near)
    stream.parser.max_batches = 1
    return stream, far


def test_a_reply_that_its_caller_has_not_asked_for_yet_is_no_silence(monkeypatch):
    monkeypatch.setattr(dialling, "_GRACE_SECONDS", 0)

    async def main():
        stream, far = await paired(AsyncMock(return_value=True))
        with far:
            stream.send(pb.FetchStreamRequest())
            far.send(b"".join(encode(Kind.MESSAGE, b"", [[bytes(30_000)]])))
            await asyncio.sleep(10 * dialling._SILENCE_SECONDS)
            assert len((await stream.receive()).batches[0]) == 30_000
            stream.close()

    asyncio.run(main())


def test_a_connection_can_be_closed_after_the_other_end_hung_up_on_a_long_write():
    async def main():
        stream, far = await paired(AsyncMock(return_value=False))
        with far:
            stream.send(pb.ProduceStreamRequest(), [[bytes(4 << 20)]])
            far.shutdown(socket.SHUT_WR)
            while await stream.loop.sock_recv(far, 1 << 20):
                pass
        with pytest.raises(ConnectionError):
            await stream.receive()
        stream.close()

    asyncio.run(main())
