"""The one gRPC port: clients' calls, replication, the nodes' control traffic, reflection and health."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from skidway.broker.config import Address, NodeError
from skidway.broker.gateway import Gateway
from skidway.broker.grpc_api.access import AccessInterceptor
from skidway.broker.grpc_api.access_service import AccessServicer
from skidway.broker.grpc_api.admin_service import AdminServicer
from skidway.broker.grpc_api.broker_service import BrokerServicer
from skidway.broker.grpc_api.calls import Context, handler
from skidway.broker.grpc_api.capacity import Capacity
from skidway.broker.grpc_api.decoding import CountingServer
from skidway.broker.grpc_api.group_service import GroupServicer
from skidway.broker.grpc_api.tls import server_credentials
from skidway.broker.node.node import Node
from skidway.broker.peers.channels import MAX_MESSAGE_BYTES
from skidway.broker.peers.checks import objection
from skidway.broker.security.guard import Guard
from skidway.internal.v1 import peer_pb2, peer_pb2_grpc
from skidway.v1 import (
    access_pb2_grpc,
    admin_pb2_grpc,
    broker_pb2_grpc,
    group_pb2_grpc,
    replication_pb2,
    replication_pb2_grpc,
)

LIVENESS_SERVICE = "liveness"
"""A name for health checks that is SERVING as long as the process answers, even while it recovers its logs."""

_CLIENT_SERVICES = (
    "skidway.v1.BrokerService",
    "skidway.v1.GroupService",
    "skidway.v1.AdminService",
    "skidway.v1.AccessService",
)
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # gRPC's default would let a second broker share the port in silence.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
)
_STOP_GRACE_SECONDS = 0.1
_COMPLAINT_SECONDS = 30.0

log = structlog.get_logger()


class _PeerServicer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._quiet_until = float("-inf")

    @handler
    async def Link(self, requests: AsyncIterator[peer_pb2.LinkRequest], context: Context) -> peer_pb2.LinkResponse:
        async for request in requests:
            if (reason := objection(request)) is None:
                self._node.receive(request)
            elif self._node.env.now() >= self._quiet_until:
                self._quiet_until = self._node.env.now() + _COMPLAINT_SECONDS
                log.error("dropping a malformed message", sender=request.sender, source=context.peer(), reason=reason)
        return peer_pb2.LinkResponse()

    @handler
    async def Replicate(self, requests: AsyncIterator[replication_pb2.ReplicateRequest], context: Context) -> None:
        async for request in requests:
            await context.write((await self._node.replicate(request)).encode())


class GrpcServer:
    def __init__(self, node: Node, gateway: Gateway, guard: Guard) -> None:
        self._tls = guard.tls
        self._node = node
        capacity = Capacity(node.node_id)
        interceptors = [AccessInterceptor(node, guard)] if guard.required else []
        self._server = grpc.aio.server(interceptors=interceptors, options=_OPTIONS + capacity.server_options)
        self._health = health.aio.HealthServicer()
        peers = _PeerServicer(node)
        access = AccessServicer(node, has_tls=guard.tls is not None)
        services: list[tuple[Any, object]] = [
            (broker_pb2_grpc.add_BrokerServiceServicer_to_server, capacity.limit(BrokerServicer(node, gateway))),
            (group_pb2_grpc.add_GroupServiceServicer_to_server, capacity.limit(GroupServicer(node, gateway))),
            (admin_pb2_grpc.add_AdminServiceServicer_to_server, capacity.limit(AdminServicer(node, gateway))),
            (access_pb2_grpc.add_AccessServiceServicer_to_server, capacity.limit(access)),
            (replication_pb2_grpc.add_ReplicationServiceServicer_to_server, peers),
            (peer_pb2_grpc.add_PeerServiceServicer_to_server, peers),
        ]
        for add, servicer in services:
            add(servicer, CountingServer(self._server))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = (*_CLIENT_SERVICES, "skidway.v1.ReplicationService", health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, self._server)
        node.on_image(lambda: None if self._ready == node.is_ready else self._follow_readiness())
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
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(_STOP_GRACE_SECONDS)

    def _follow_readiness(self) -> None:
        self._ready = self._node.is_ready
        self._node.tasks.spawn(self._publish_readiness())

    async def _publish_readiness(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", *_CLIENT_SERVICES):
            await self._health.set(service, statuses.SERVING if self._ready else statuses.NOT_SERVING)
