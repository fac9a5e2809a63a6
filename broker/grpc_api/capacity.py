"""How much of a node its gRPC clients may take: calls and connections.

Only the clients' services are counted. The nodes' own streams and health checks pass whatever the clients do, and the
port takes more connections than clients may use, so that a node which restarts still gets in.
"""

from __future__ import annotations

import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import structlog

from skidway.broker.grpc_api.calls import Context
from skidway.broker.grpc_api.sockets import shut_down
from skidway.broker.operations import ThisBroker
from skidway.wire.errors import Code, Fault

MAX_CALLS = 20_000
MAX_CONNECTIONS = 10_000
"""Those with a call in progress."""
IDLE_SECONDS = 120
HANDSHAKE_SECONDS = 10
READ_AHEAD_BYTES = 4 * 1024 * 1024
"""What gRPC takes in for a stream that is not being read. No budget can count it."""

log = structlog.get_logger()


class Capacity:
    def __init__(self, broker: ThisBroker) -> None:
        self.memory = broker.memory
        self.port = 0
        """Set when the server listens."""
        self._broker = broker
        # The Kafka port may take half of the process's files, and the logs a quarter.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = MAX_CONNECTIONS if files < 0 else min(MAX_CONNECTIONS, files // 6)
        self._calls_by_connection: Counter[str] = Counter()
        self._calls = 0
        self._to_disconnect: set[str] = set()

    @property
    def server_options(self) -> tuple[tuple[str, int], ...]:
        # No limit on one connection's streams: gRPC's clients queue in silence at that one, and forwarded calls would
        # hold up replication, whose connection they share.
        return (
            ("grpc.max_allowed_incoming_connections", self._max_connections + max(16, self._max_connections // 5)),
            ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
            ("grpc.server_handshake_timeout_ms", HANDSHAKE_SECONDS * 1000),
            # gRPC would size each stream's window by timing pings, and a busy broker is slow to answer those.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", READ_AHEAD_BYTES),
            ("grpc.http2.max_frame_size", READ_AHEAD_BYTES // 4),
            # gRPC's own queue of new calls cancels at random from 1,000 on, those of other nodes too.
            ("grpc.server.max_pending_requests", 2 * MAX_CALLS),
            ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_CALLS),
        )

    @contextmanager
    def call(self, context: Context) -> Iterator[None]:
        """Counts a call, or raises a `Fault`."""
        connection = context.peer()
        if excess := self._excess(connection):
            raise Fault(Code.LIMIT_EXCEEDED, f"node {self._broker.config.node_id} is at its limit of {excess}")
        self._calls += 1
        self._calls_by_connection[connection] += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._calls_by_connection[connection] -= 1
            if not self._calls_by_connection[connection]:
                del self._calls_by_connection[connection]

    def disconnect(self, connection: str) -> None:
        """Ends a connection, and every call on it, to get back the memory of the replies that it does not read."""
        if not self._to_disconnect:
            self._broker.spawn(self._disconnect_all())
        self._to_disconnect.add(connection)

    async def _disconnect_all(self) -> None:
        connections, self._to_disconnect = sorted(self._to_disconnect), set()
        reason = "it does not read its replies, and others need the memory"
        log.warning("closing gRPC connections", count=len(connections), first=connections[0], reason=reason)
        try:
            await self._broker.offload(partial(shut_down, connections, self.port))
        except (OSError, ValueError) as error:
            log.error("cannot close them", reason=str(error))

    def _excess(self, connection: str) -> str:
        if self._calls >= MAX_CALLS:
            return f"{MAX_CALLS} calls in progress: make fewer at once, or add brokers"
        if connection not in self._calls_by_connection and len(self._calls_by_connection) >= self._max_connections:
            remedy = "add brokers" if self._max_connections == MAX_CONNECTIONS else "raise its `ulimit -Hn`"
            return f"{self._max_connections} busy connections: share clients, or {remedy}"
        return ""
