"""The one gRPC port: clients' calls, replication, the nodes' control traffic, reflection and health."""

from __future__ import annotations

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from skidway.broker.config import Address, NodeError
from skidway.broker.grpc_api.access_service import AccessServicer
from skidway.broker.grpc_api.admin_service import AdminServicer
from skidway.broker.grpc_api.authentication import AuthenticationInterceptor
from skidway.broker.grpc_api.broker_service import BrokerServicer
from skidway.broker.grpc_api.budgeted import BudgetedServer
from skidway.broker.grpc_api.capacity import Capacity
from skidway.broker.grpc_api.group_service import GroupServicer
from skidway.broker.grpc_api.mirror_service import MirrorServicer
from skidway.broker.grpc_api.peer_service import PeerServicer
from skidway.broker.grpc_api.queue_service import QueueServicer
from skidway.broker.grpc_api.search_service import SearchServicer
from skidway.broker.grpc_api.tls import server_credentials
from skidway.broker.grpc_api.transaction_service import TransactionPeerServicer, TransactionServicer
from skidway.broker.operations import MAX_MESSAGE_BYTES, Operations
from skidway.internal.v1 import peer_pb2_grpc, transaction_peer_pb2_grpc
from skidway.v1 import (
    access_pb2_grpc,
    admin_pb2_grpc,
    broker_pb2_grpc,
    group_pb2_grpc,
    mirror_pb2_grpc,
    queue_pb2_grpc,
    replication_pb2_grpc,
    search_pb2_grpc,
    transaction_pb2_grpc,
)

LIVENESS_SERVICE = "liveness"
"""A name for health checks that is SERVING as long as the process answers, even while it recovers its logs."""

_CLIENT_SERVICES = (
    "skidway.v1.BrokerService",
    "skidway.v1.GroupService",
    "skidway.v1.TransactionService",
    "skidway.v1.QueueService",
    "skidway.v1.MirrorService",
    "skidway.v1.AdminService",
    "skidway.v1.AccessService",
    "skidway.v1.SearchService",
)
_MAX_HEADER_BYTES = 32 * 1024
"""A login by certificate sends its chain in a header. Four large certificates do not fit in gRPC's default, 8 KiB."""
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # gRPC's default would let a second broker share the port in silence.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_metadata_size", _MAX_HEADER_BYTES),
    ("grpc.absolute_max_metadata_size", _MAX_HEADER_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
)
_STOP_GRACE_SECONDS = 0.1


class GrpcServer:
    def __init__(self, operations: Operations) -> None:
        broker = self._broker = operations.this_broker
        self._tls = broker.tls
        capacity = self._capacity = Capacity(broker)
        interceptors = [AuthenticationInterceptor(operations.logins)] if operations.logins.required else []
        self._server = grpc.aio.server(interceptors=interceptors, options=_OPTIONS + capacity.server_options)
        self._health = health.aio.HealthServicer()
        peers, transaction_peers = PeerServicer(operations), TransactionPeerServicer(operations)
        services: list[tuple[Any, object]] = [
            (broker_pb2_grpc.add_BrokerServiceServicer_to_server, BrokerServicer(operations)),
            (group_pb2_grpc.add_GroupServiceServicer_to_server, GroupServicer(operations)),
            (transaction_pb2_grpc.add_TransactionServiceServicer_to_server, TransactionServicer(operations)),
            (queue_pb2_grpc.add_QueueServiceServicer_to_server, QueueServicer(operations)),
            (mirror_pb2_grpc.add_MirrorServiceServicer_to_server, MirrorServicer(operations)),
            (admin_pb2_grpc.add_AdminServiceServicer_to_server, AdminServicer(operations)),
            (access_pb2_grpc.add_AccessServiceServicer_to_server, AccessServicer(operations)),
            (search_pb2_grpc.add_SearchServiceServicer_to_server, SearchServicer(operations)),
            (replication_pb2_grpc.add_ReplicationServiceServicer_to_server, peers),
            (peer_pb2_grpc.add_PeerServiceServicer_to_server, peers),
            (transaction_peer_pb2_grpc.add_TransactionPeerServiceServicer_to_server, transaction_peers),
        ]
        for add, servicer in services:
            counted = None if servicer in (peers, transaction_peers) else capacity
            add(servicer, BudgetedServer(self._server, broker.compute, counted))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = (*_CLIENT_SERVICES, "skidway.v1.ReplicationService", health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, self._server)
        broker.on_metadata(lambda: None if self._ready == broker.is_ready else self._follow_readiness())
        self._ready = False

    async def start(self, listen: Address) -> None:
        await self._health.set(LIVENESS_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._publish_readiness()
        try:
            if self._tls is None:
                self._server.add_insecure_port(str(listen))
            else:
                self._server.add_secure_port(str(listen), server_credentials(self._tls))
        except RuntimeError:
            raise NodeError(f"cannot listen on {listen}: stop what uses the port, or choose another --listen") from None
        self._capacity.port = listen.port
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(_STOP_GRACE_SECONDS)

    def _follow_readiness(self) -> None:
        self._ready = self._broker.is_ready
        self._broker.spawn(self._publish_readiness())

    async def _publish_readiness(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *_CLIENT_SERVICES):
            await self._health.set(service, statuses.SERVING if self._ready else statuses.NOT_SERVING)
