"""The Kafka port: its listener, and the limits that hold across its connections."""

from __future__ import annotations

import asyncio
import itertools
import resource

import structlog

from skidway.broker.config import Address, NodeError
from skidway.broker.front_end.handshakes import Handshakes
from skidway.broker.kafka_api.advertised import Advertised
from skidway.broker.kafka_api.apis import Handler
from skidway.broker.kafka_api.connection import Connection
from skidway.broker.kafka_api.fetch_sessions import FetchSession, FetchSessions
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Caller, LogLimiter, Offload, Operations, Origin

MAX_CONNECTIONS = 10_000

_REVIEW_SECONDS = 1.0
_STOP_SECONDS = 1.0

log = structlog.get_logger()


class KafkaServer:
    _advertised: Advertised

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        broker = self._broker = operations.this_broker
        self.now = broker.now
        self.memory = broker.memory
        self.compute: Offload = broker.compute
        self.handlers: dict[int, Handler] = {}
        self._handshakes = broker.tls and Handshakes(
            broker.tls,
            lambda: Connection(self),
            self.hung_up,
            client_certificates=operations.logins.required,
            how_to_use_tls="set security.protocol=SASL_SSL or SSL",
        )
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._listener: asyncio.Server | None = None
        self._reviewer: asyncio.Task[None] | None = None
        self._fetch_sessions = FetchSessions(self.memory)
        self._session_numbers = itertools.count(1)
        self._refusals = LogLimiter(self.now, "refused more Kafka requests")
        self._hangups = LogLimiter(self.now, "closed more Kafka connections")
        # Half of the process's files, so that clients cannot take those that the logs need.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = MAX_CONNECTIONS if files < 0 else min(MAX_CONNECTIONS, files // 2)

    async def start(self, address: Address) -> None:
        self._advertised = Advertised(self._broker.config.kafka_advertise)
        protocol = self._handshakes.protocol if self._handshakes else lambda: Connection(self)
        try:
            self._listener = await asyncio.get_running_loop().create_server(
                protocol, address.host, address.port, backlog=1024
            )
        except OSError as error:
            raise NodeError(f"cannot listen on {address}: {error.strerror}. Choose another --kafka-listen") from None
        self._reviewer = asyncio.create_task(self._review())
        log.info("serving Kafka clients", listen=str(address), advertise=self._broker.config.kafka_advertise)

    async def stop(self) -> None:
        """Call after the node has left, which has answered what was waiting: those replies still go out."""
        if self._listener is None or self._reviewer is None:
            return
        self._listener.close()
        if self._handshakes:
            self._handshakes.cancel()
        for connection in self._connections:
            connection.finish()
        if self._connections:
            await asyncio.wait(self._connections.values(), timeout=_STOP_SECONDS)
        tasks = [self._reviewer, *self._connections.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    # The rest is what a `Connection` asks of its port.

    def opened(self, connection: Connection, host: str) -> Session:
        if len(self._connections) >= self._max_connections:
            reason = f"{self._max_connections} connections are open: use fewer clients, or raise `ulimit -n`"
            asyncio.get_running_loop().call_soon(connection.abort, reason)
        else:
            self._connections[connection] = task = asyncio.create_task(connection.run())
            task.add_done_callback(lambda _: self._connections.pop(connection))
        return Session(
            self._operations,
            self._advertised,
            FetchSession(self._fetch_sessions),
            self._refusals,
            Caller(origin=Origin("kafka", host)),
            next(self._session_numbers),
        )

    def hung_up(self, host: str, reason: str) -> None:
        if self._hangups.allows((host, reason)):
            log.warning("closed a Kafka connection", client=host, reason=reason)

    async def _review(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_SECONDS)
            now = self.now()
            self._advertised.review(now)
            for connection in self._connections:
                connection.review(now)
