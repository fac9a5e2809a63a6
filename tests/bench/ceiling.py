"""How fast bytes can be replicated through grpcio on this machine, with everything else left out.

The first process stores what it is sent and hands it to the others, which ask for it by byte position. Each
checksums what it stores, and a write is confirmed once all hold it. Without records, partitions or metadata this is
about the most that a broker built on grpcio can reach.
"""

import asyncio
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
from fastcrc import crc32

from skidway.broker.testing._ports import reserve_port
from tests.bench.processes import Server
from tests.bench.session import run_job

REQUEST_BYTES = 256 * 1024
_PULL_BYTES = 1024 * 1024
_WINDOW = 5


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


async def load(port, seconds):
    channel, call = _call(port, "write")
    data = os.urandom(REQUEST_BYTES)
    async with channel, asyncio.timeout(seconds + 60):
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


def measure(directory, replicas, seconds):
    with ExitStack() as stack:
        port = stack.enter_context(reserve_port()).getsockname()[1]
        for role, number in [("first", replicas - 1), *(("other", n) for n in range(replicas - 1))]:
            path = directory / f"{role}-{number}"
            server = Server([sys.executable, "-m", __name__, role, path, port, number], port, path.with_suffix(".log"))
            stack.callback(path.unlink, missing_ok=True)
            stack.callback(server.kill)
            server.launch()
            server.await_port()
        return run_job("load_ceiling", port=port, seconds=seconds)


if __name__ == "__main__":
    role = {"first": _first, "other": _other}[sys.argv[1]]
    asyncio.run(role(Copy(Path(sys.argv[2])), int(sys.argv[3]), int(sys.argv[4])))
