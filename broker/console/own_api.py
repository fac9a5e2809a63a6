"""The console as a client of its own node's gRPC port.

It passes on the caller's credentials and has none of its own, so it can show exactly what the API would, and no more.
"""

from __future__ import annotations

from typing import Any

import grpc
from google.protobuf.message import Message

from skidway.broker.config import Address, NodeConfig, parse_address
from skidway.broker.security.tls import Material, Tls
from skidway.v1 import admin_pb2, broker_pb2

READ_ONLY_CALLS: dict[str, tuple[str, type[Message], type[Message]]] = {
    name: (f"/skidway.v1.{service}/{name}", getattr(module, f"{name}Request"), getattr(module, f"{name}Response"))
    for module, service, names in [
        (admin_pb2, "AdminService", "DescribeCluster ListTopics DescribeTopic ListMoves ListGroups DescribeGroup"),
        (broker_pb2, "BrokerService", "Fetch ListOffsets"),
    ]
    for name in names.split()
}
_TIMEOUT = 5.0
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class OwnApi:
    def __init__(self, config: NodeConfig, listen: Address, tls: Tls | None) -> None:
        self._target = Address(_LOOPBACK.get(listen.host, listen.host), listen.port)
        known_as = (config.advertise, config.voters.get(config.node_id, config.advertise))
        self._names = [*(parse_address(address).host for address in known_as), self._target.host, "localhost"]
        self._tls = tls
        self._material: Material | None = None
        self._channel: grpc.aio.Channel | None = None

    async def call(self, name: str, request: Message, authorization: str | None) -> Any:
        """Raises `grpc.aio.AioRpcError`."""
        method, request_type, response_type = READ_ONLY_CALLS[name]
        send: Any = (await self._open()).unary_unary(method, request_type.SerializeToString, response_type.FromString)
        return await send(
            request, timeout=_TIMEOUT, metadata=[("authorization", authorization)] if authorization else []
        )

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close(_TIMEOUT)

    async def _open(self) -> grpc.aio.Channel:
        material = self._tls.material if self._tls else None
        if material is not self._material:
            self._material = material
            await self.close()
        if self._channel is None:
            options: list[tuple[str, object]] = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
            if material is None:
                self._channel = grpc.aio.insecure_channel(f"dns:///{self._target}", options)
            else:
                name = next(filter(material.bears, self._names), self._names[0])
                options.append(("grpc.ssl_target_name_override", name))
                credentials = grpc.ssl_channel_credentials(material.ca)
                self._channel = grpc.aio.secure_channel(f"dns:///{self._target}", credentials, options)
        return self._channel
