"""How fast Python can replicate bytes on this machine, through grpcio or plain sockets, with everything else left out.

The first process stores what it is sent and hands it to the others. Each checksums what it stores, and a write is
confirmed once all hold it. Without records, partitions or metadata this is about the most that a broker can reach.
"""

import asyncio
import os
import socket
import statistics
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import grpc
from fastcrc import crc32

from skidway.broker.testing._ports import reserve_port
from tests.bench.processes import Server
from tests.bench.session import run_job

REQUEST_BYTES = 256 * 1024
_PULL_BYTES = 1024 * 1024
_WINDOW = 5
_PATIENCE = 60
_WRITER, _REPLICA, _STORED = b"w", b"r", b"s"


class Copy:
    def __init__(self, path):
        self.file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self.size = 0

    def add(self, data):
        crc32.iscsi(data)
        self.size += os.write(self.file, data)


async def _first(copy, port, others):
    held, changed = dict.fromkeys(map(str, range(others)), 0), asyncio.Event()

    async def until(condition):
        while not condition():
            changed.clear()
            await changed.wait()

    async def write(requests, context):
        ends = asyncio.Queue()

        async def confirm():
            while end := await ends.get():
                await until(lambda: min(held.values(), default=end) >= end)
                await context.write(b"ok")

        confirming = asyncio.create_task(confirm())
        async for data in requests:
            copy.add(data)
            ends.put_nowait(copy.size)
            changed.set()
        ends.put_nowait(0)
        await confirming

    async def pull(requests, context):
        async for request in requests:
            name, size = request.decode().split()
            held[name] = int(size)
            changed.set()
            await until(lambda name=name: copy.size > held[name])
            await context.write(os.pread(copy.file, _PULL_BYTES, held[name]))

    handlers = {call.__name__: grpc.stream_stream_rpc_method_handler(call) for call in (write, pull)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bytes", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


def _call(port, name):
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    return channel, channel.stream_stream(f"/bytes/{name}")()


async def _other(copy, port, name):
    _channel, call = _call(port, "pull")
    while True:
        await call.write(f"{name} {copy.size}".encode())
        copy.add(await call.read())


async def _flood_grpc(port, seconds):
    channel, call = _call(port, "write")
    data = os.urandom(REQUEST_BYTES)
    async with channel, asyncio.timeout(seconds + _PATIENCE):
        for _ in range(_WINDOW):
            await call.write(data)
        await call.read()  # By now every process has started.
        began, confirmed = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            await call.write(data)
            if await call.read() != b"ok":
                raise RuntimeError("the stream ended early")
            confirmed += 1
        return {"mb_per_s": confirmed * REQUEST_BYTES / (time.monotonic() - began) / 1e6}


async def _lone_grpc(port, count):
    channel, call = _call(port, "write")
    durations = []
    async with channel, asyncio.timeout(_PATIENCE):
        for _ in range(count):
            began = time.monotonic()
            await call.write(bytes(100))
            if await call.read() != b"ok":
                raise RuntimeError("the stream ended early")
            durations.append((time.monotonic() - began) * 1000)
    return {"p50_ms": statistics.median(durations[count // 10 :])}


# Over plain sockets every request has REQUEST_BYTES, so none needs a frame, and each is answered with one byte.


def _connect(port, role):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(role)
    return connection


def _requests(connection):
    buffer = memoryview(bytearray(REQUEST_BYTES))
    while connection.recv_into(buffer, REQUEST_BYTES, socket.MSG_WAITALL) == REQUEST_BYTES:
        yield buffer


def _await_stored(connection):
    if connection.recv(1) != _STORED:
        raise RuntimeError("the connection ended early")


def _first_on_sockets(copy, port, others):
    writer, replicas, stored = None, [], SimpleQueue()
    with socket.create_server(("127.0.0.1", port)) as server:
        while writer is None or len(replicas) < others:
            connection = server.accept()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            role = connection.recv(1)  # Nothing, from whoever only looks whether the port is open.
            if role == _WRITER:
                writer = connection
            elif role == _REPLICA:
                replicas.append(connection)

    def confirm():
        while stored.get():
            for replica in replicas:
                _await_stored(replica)
            writer.sendall(_STORED)

    threading.Thread(target=confirm, daemon=True).start()
    for data in _requests(writer):
        copy.add(data)
        for replica in replicas:
            os.sendfile(replica.fileno(), copy.file, copy.size - REQUEST_BYTES, REQUEST_BYTES)
        stored.put(True)


def _other_on_sockets(copy, port, name):
    connection = _connect(port, _REPLICA)
    for data in _requests(connection):
        copy.add(data)
        connection.sendall(_STORED)


def _flood_sockets(port, seconds):
    data = os.urandom(REQUEST_BYTES)
    with _connect(port, _WRITER) as connection:
        connection.settimeout(_PATIENCE)
        for _ in range(_WINDOW):
            connection.sendall(data)
        _await_stored(connection)  # By now every process has started.
        began, confirmed = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            connection.sendall(data)
            _await_stored(connection)
            confirmed += 1
        return {"mb_per_s": confirmed * REQUEST_BYTES / (time.monotonic() - began) / 1e6}


def _blocking(function):
    return lambda *arguments, **options: asyncio.run(function(*arguments, **options))


LOADS = {"grpc": _blocking(_flood_grpc), "grpc-lone": _blocking(_lone_grpc), "sockets": _flood_sockets}
_ROLES = {
    "grpc": {"first": _blocking(_first), "other": _blocking(_other)},
    "sockets": {"first": _first_on_sockets, "other": _other_on_sockets},
}


def measure(directory, replicas, load, **arguments):
    """`load` is a key of LOADS, which starts with the name of its transport."""
    transport = load.partition("-")[0]
    with ExitStack() as stack:
        port = stack.enter_context(reserve_port()).getsockname()[1]
        for role, number in [("first", replicas - 1), *(("other", n) for n in range(replicas - 1))]:
            path = directory / f"{role}-{number}"
            command = [sys.executable, "-m", __name__, transport, role, path, port, number]
            server = Server(command, port, path.with_suffix(".log"))
            stack.callback(path.unlink, missing_ok=True)
            stack.callback(server.kill)
            server.launch()
            server.await_port()
        return run_job("load_ceiling", load=load, port=port, **arguments)


if __name__ == "__main__":
    _ROLES[sys.argv[1]][sys.argv[2]](Copy(Path(sys.argv[3])), int(sys.argv[4]), int(sys.argv[5]))
