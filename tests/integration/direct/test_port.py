"""What the direct port refuses, and what it takes back from callers that stall."""

import contextlib
import random
import socket
import struct

import grpc
import pytest

from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin, Producer
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import broker_pb2_grpc
from skidway.v1.replication_pb2 import ReplicateRequest
from skidway.wire.direct.frames import Kind, encode
from skidway.wire.errors import Code, Fault
from tests.integration.direct.wire import Wire
from tests.integration.limits.lowered import MIB, batch_of, one_broker


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with reserve_port() as reserved:
        flags = ["--direct-listen", f"127.0.0.1:{reserved.getsockname()[1]}", "--auto-create-topics"]
        limits = {"broker.direct_api.server.MAX_CONNECTIONS": 12, "broker.node.fetching._LEAST_ALLOWANCE": 32 * MIB}
        with one_broker(tmp_path_factory.mktemp("port"), "", limits, [*flags, "--memory-budget", "64MiB"]) as running:
            with Producer(running.address) as producer:
                producer.send_many("t", [bytes(MIB // 2)] * 48).result()
            with Admin(running.address) as admin:
                admin.create_topic("quiet")
            yield running


@pytest.fixture(scope="module")
def port(server):
    with grpc.insecure_channel(server.address) as channel:
        return broker_pb2_grpc.BrokerServiceStub(channel).Metadata(pb.MetadataRequest(), timeout=60).direct_port


def header(kind, count=0, message=0, batches=0):
    return struct.pack(">BIII", kind, count, message, batches)


def write(port, batch):
    with Wire(port) as wire:
        wire.greet("ProduceStream")
        wire.send(pb.ProduceStreamRequest(batches=[{"topic": "t"}]), batch)
        return pb.ProduceStreamResponse.FromString(wire.receive().message).results[0]


@pytest.mark.parametrize(
    ("method", "data", "code", "words"),
    [
        (None, b"GET / HTTP/1.1\r\n\r\n", Code.INVALID_ARGUMENT, "not a frame"),
        (None, header(Kind.HELLO, message=40_000), Code.LIMIT_EXCEEDED, "at most 32768"),
        (None, header(Kind.MESSAGE), Code.INVALID_ARGUMENT, "begin with a HELLO"),
        (None, header(Kind.HELLO, message=13) + b"\x0a\x0bFetchStream", Code.UNAVAILABLE, "another broker"),
        ("ProduceStream", header(Kind.MESSAGE, batches=65 * MIB), Code.LIMIT_EXCEEDED, "bytes"),
        ("ProduceStream", header(Kind.MESSAGE, count=20_001), Code.LIMIT_EXCEEDED, "20001 batches"),
        ("ProduceStream", header(Kind.MESSAGE, count=1) + bytes(4), Code.INVALID_ARGUMENT, "its message 0"),
        ("FetchStream", header(Kind.MESSAGE, message=1) + b"\xff", Code.INVALID_ARGUMENT, "FetchStreamRequest"),
        ("FetchStream", header(Kind.HELLO), Code.INVALID_ARGUMENT, "only MESSAGE"),
    ],
)
def test_a_bad_frame_ends_the_stream_with_its_reason(port, method, data, code, words):
    with Wire(port) as wire:
        if method:
            wire.greet(method)
        wire.socket.sendall(data)
        with pytest.raises(Fault, match=words) as refusal:
            wire.receive()
    assert refusal.value.code is code


def test_a_damaged_batch_is_refused(port):
    batch = batch_of(b"value")
    assert write(port, batch[:-2] + b"x" + batch[-1:]).error.code == Code.CORRUPT_BATCH
    assert not write(port, batch).HasField("error")


def test_damaged_requests_never_make_the_broker_fail(server, port):
    requests = {
        "ProduceStream": (pb.ProduceStreamRequest(batches=[{"topic": "t"}], timeout_ms=50), [[batch_of(b"value")]]),
        "FetchStream": (pb.FetchStreamRequest(positions=[{"topic": "t", "offset": 1}], max_bytes=1), []),
        "Replicate": (ReplicateRequest(follower=2, leader=1, positions=[{"partition": 1, "offset": 5}]), []),
    }
    outcomes = set()
    for seed in range(300):
        rng = random.Random(seed)
        method = rng.choice(list(requests))
        request, batches = requests[method]
        data = bytearray(b"".join(encode(Kind.MESSAGE, request.SerializeToString(), batches)))
        data[rng.randrange(min(40, len(data)))] = rng.choice([0, 1, 3, 255, rng.randrange(256)])
        with Wire(port) as wire:
            wire.greet(method)
            wire.socket.sendall(data)
            _, count, message, entries = struct.unpack_from(">BIII", data)
            if 13 + 4 * count + message + entries > len(data):
                wire.socket.shutdown(socket.SHUT_WR)
            try:
                outcomes.add(wire.receive().kind)
            except Fault as fault:
                assert fault.code is not Code.INTERNAL, seed
                outcomes.add(Kind.END)
            except ConnectionError:
                pass
    assert outcomes == {Kind.MESSAGE, Kind.END}
    assert '"exception"' not in server.log()


def test_connections_that_say_nothing_keep_nobody_out(port):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(Wire(port)) for _ in range(14)]
        assert not write(port, batch_of(b"value")).HasField("error")
        with pytest.raises(ConnectionError):
            silent[0].receive()


def test_the_broker_shows_that_it_is_alive_only_while_it_is_the_one_that_is_slow(port):
    with Wire(port) as stuck, Wire(port) as waiting:
        stuck.greet("ProduceStream")
        stuck.socket.sendall(header(Kind.MESSAGE, message=100) + bytes(50))
        waiting.greet("FetchStream")
        waiting.send(pb.FetchStreamRequest(positions=[{"topic": "quiet"}], max_wait_ms=60_000))
        assert waiting.socket.makefile("rb").read(5 * 13) == 5 * header(Kind.ALIVE)
        stuck.socket.shutdown(socket.SHUT_WR)
        assert stuck.socket.makefile("rb").read() in (b"", header(Kind.ALIVE))


def test_a_sender_that_stalls_gives_its_memory_up(server, port):
    with Wire(port) as stalled:
        stalled.greet("ProduceStream")
        stalled.socket.sendall(header(Kind.MESSAGE, batches=30 * MIB) + bytes(20 * MIB))
        assert not write(port, batch_of(bytes(MIB // 2))).HasField("error")
        with pytest.raises(ConnectionError):
            stalled.receive()
    assert "others need the memory" in server.log()


def test_a_reader_that_stalls_gives_its_memory_up(port):
    request = pb.FetchStreamRequest(positions=[{"topic": "t"}], max_bytes=32 * MIB, max_wait_ms=30_000)
    with Wire(port) as stalled, Wire(port) as reader:
        stalled.greet("FetchStream")
        stalled.send(request)
        while stalled.socket.recv(13) == header(Kind.ALIVE):
            pass
        reader.greet("FetchStream")
        reader.send(request)
        assert len(reader.receive().batches[0]) > MIB // 2
        with contextlib.suppress(ConnectionError):
            while stalled.socket.recv(MIB):  # This would time out, had the broker kept the connection.
                pass
