"""The direct port's listener, its greeting, and the limits that hold across its connections.

A caller that is turned away here loses only speed, since gRPC serves the same streams.
"""

from __future__ import annotations

import asyncio
import resource
import socket

import structlog
from google.protobuf.message import DecodeError

from skidway.broker.config import Address, NodeError
from skidway.broker.direct_api.connection import Connection
from skidway.broker.direct_api.streams import METHODS, Stream
from skidway.broker.front_end.handshakes import Handshakes
from skidway.broker.operations import MAX_PARTITIONS, LogLimiter, Operations, Origin
from skidway.v1 import broker_pb2 as pb
from skidway.wire.direct.connection import ALIVE_SECONDS
from skidway.wire.direct.frames import MAX_FRAME_BYTES, Kind
from skidway.wire.errors import Code, Fault

MAX_CONNECTIONS = 2000
GREETING_SECONDS = 10.0

_KEEPALIVE_SECONDS = 60
_STOP_SECONDS = 0.1

log = structlog.get_logger()


class DirectServer:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        broker = self._broker = operations.this_broker
        self._instance = broker.random_id()
        self._handshakes = broker.tls and Handshakes(
            broker.tls, self._connection, self._hung_up, client_certificates=False, how_to_use_tls="give it the CA"
        )
        self._tasks: dict[Connection, asyncio.Task[None]] = {}
        self._strangers: dict[Connection, None] = {}
        self._listener: asyncio.Server | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._hangups = LogLimiter(broker.now, "closed more direct connections")
        # What the other ports and the logs leave of the process's files.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = MAX_CONNECTIONS if files < 0 else min(MAX_CONNECTIONS, files // 32)

    async def start(self, listen: Address, advertise: Address) -> None:
        """A wildcard in `advertise` stands for the host at which each caller reaches the gRPC port."""
        protocol = self._handshakes.protocol if self._handshakes else self._connection
        try:
            self._listener = await asyncio.get_running_loop().create_server(protocol, *listen, backlog=1024)
        except OSError as error:
            raise NodeError(f"cannot listen on {listen}: {error.strerror}. Choose another --direct-listen") from None
        host = "" if advertise.is_wildcard else advertise.host
        self._broker.direct_port = pb.DirectPort(host=host, port=advertise.port, instance=self._instance)

    async def stop(self) -> None:
        """Call after the node has left, which has answered what was waiting: those replies still go out."""
        if self._listener is None:
            return
        self._listener.close()
        if self._handshakes:
            self._handshakes.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_STOP_SECONDS)
        for connection in self._tasks:
            connection.abort()
        if self._tasks:
            await asyncio.wait(self._tasks.values())
        if self._ticker is not None:
            self._ticker.cancel()

    def _connection(self) -> Connection:
        return Connection(self._opened, self._hung_up)

    def _opened(self, connection: Connection) -> None:
        if len(self._tasks) >= self._max_connections:
            self._hung_up(connection.host, f"{self._max_connections} are open, so further streams use gRPC")
            if not self._strangers:
                return connection.abort()
            # The oldest goes, so that connections which say nothing cannot keep out those that do.
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.abort()
        self._strangers[connection] = None
        connection.task = self._tasks[connection] = asyncio.create_task(self._run(connection))
        connection.task.add_done_callback(lambda _: self._forget(connection))
        if self._ticker is None:
            self._ticker = asyncio.create_task(self._show_alive())

    def _forget(self, connection: Connection) -> None:
        del self._tasks[connection]
        self._strangers.pop(connection, None)
        connection.task = None

    async def _run(self, connection: Connection) -> None:
        fault = None
        try:
            await self._serve(connection)
        except Fault as refusal:
            fault = refusal
        except (ConnectionError, TimeoutError):
            pass
        except Exception as error:
            log.exception("direct stream failed")
            fault = Fault(Code.INTERNAL, f"the broker failed with {type(error).__name__}: see its log")
        finally:
            await connection.end(fault)

    async def _serve(self, connection: Connection) -> None:
        logins = self._operations.logins
        async with asyncio.timeout(GREETING_SECONDS):
            hello = await self._hello(connection)
            caller = logins.admit(await logins.verify_header(hello.authorization), Origin("direct", connection.host))
        self._strangers.pop(connection, None)
        _keep_alive(connection.transport.get_extra_info("socket"))
        request, serve = METHODS[hello.method]
        connection.parser.max_bytes, connection.parser.max_batches = MAX_FRAME_BYTES, MAX_PARTITIONS
        if hello.method == "Replicate":  # It refuses all but nodes before it reads, and must never wait for memory.
            connection.refills_window = True
        else:
            connection.count_in(self._broker.memory)
        await connection.reply(Kind.WELCOME)
        with logins.while_logged_in(caller), self._broker.count_direct_stream(hello.method):
            await serve(Stream(self._operations, connection, caller, request))

    async def _hello(self, connection: Connection) -> pb.DirectHello:
        frame = await connection.read()
        try:
            hello = pb.DirectHello.FromString(frame.message)
        except DecodeError:
            hello = pb.DirectHello()
        if frame.kind is not Kind.HELLO or hello.method not in METHODS:
            raise Fault(Code.INVALID_ARGUMENT, f"begin with a HELLO that names one of {', '.join(METHODS)}")
        if hello.instance != self._instance:
            raise Fault(Code.UNAVAILABLE, "this is another broker, or it has restarted: check --direct-advertise")
        return hello

    async def _show_alive(self) -> None:
        while self._tasks:
            await asyncio.sleep(ALIVE_SECONDS)
            for connection in self._tasks:
                connection.show_alive()
        self._ticker = None

    def _hung_up(self, host: str, reason: str) -> None:
        if self._hangups.allows((host, reason)):
            log.warning("closed a direct connection", client=host, reason=reason)


def _keep_alive(connected: socket.socket | None) -> None:
    """Or a caller that vanished between two requests would keep its place for ever."""
    try:
        if connected is not None:
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            if (idle := getattr(socket, "TCP_KEEPIDLE", None)) is not None:
                connected.setsockopt(socket.IPPROTO_TCP, idle, _KEEPALIVE_SECONDS)
    except OSError as error:
        raise ConnectionError("connection closed") from error
