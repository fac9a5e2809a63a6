"""The `Network` of a real node, over gRPC.

Each address gets two connections: one for control messages, and one for records and forwarded requests. So a heartbeat
never queues behind a megabyte of batches. Both are closed once no control message has gone there for a while.
Replication moves to a third, on the direct port, if the other node has one.
"""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

import grpc

from skidway.broker.node.environment import LinkWatcher, Stream
from skidway.broker.node.rpc import REPLICATE, Method, Reply, Request
from skidway.broker.node.waiting import Tasks
from skidway.broker.peers import calls
from skidway.broker.peers.channels import open_channel
from skidway.broker.peers.direct import ReplicationStream
from skidway.broker.peers.link import ControlLink
from skidway.broker.security.keyring import Keyring
from skidway.internal.v1 import peer_pb2
from skidway.wire.direct.dialling import Failures

_DRAIN_SECONDS = 65.0
"""How long a replaced channel's calls may go on: longer than a fetch can wait."""


class GrpcNetwork:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        keyring.on_change(self._use_new_credentials)
        self._links: dict[str, ControlLink] = {}
        self._data_channels: dict[str, grpc.aio.Channel] = {}
        self._direct_failures = Failures()
        self._watchers: list[LinkWatcher] = [self]
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks(lambda error: self._loop.call_exception_handler({"exception": error}))

    def watch(self, watcher: LinkWatcher) -> None:
        self._watchers.append(watcher)

    def send(self, address: str, message: peer_pb2.LinkRequest) -> None:
        self._link(address).send(message)

    async def call(self, address: str, method: Method[Request, Reply], request: Request, deadline: float) -> Reply:
        return await calls.call(self._data_channel(address), method, request, deadline - self._loop.time())

    async def open_stream(self, address: str, method: Method[Request, Reply]) -> Stream[Request, Reply]:
        stream: Stream[Any, Any] = await calls.open_stream(self._data_channel(address), method)
        if method is REPLICATE:
            channel = partial(self._data_channel, address)
            stream = ReplicationStream(address, stream, channel, self._keyring, self._direct_failures)
        return stream

    async def close(self) -> None:
        await self._tasks.cancel()

    def link_connected(self, address: str) -> None:
        """Replaces a failed data channel. A new one looks the name up again, and has no back-off to sit out."""
        channel = self._data_channels.get(address)
        if channel is not None and channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            self._retire_data_channel(address)

    def link_refused(self, address: str) -> None:
        """The data channel finds that out by itself."""

    def _link(self, address: str) -> ControlLink:
        link = self._links.get(address)
        if link is None:
            link = self._links[address] = ControlLink(address, self._watchers, self._keyring)
            self._tasks.spawn(self._keep(address, link))
        return link

    async def _keep(self, address: str, link: ControlLink) -> None:
        try:
            await link.run()
        finally:
            del self._links[address]
            if (channel := self._data_channels.pop(address, None)) is not None:
                await channel.close()

    def _data_channel(self, address: str) -> grpc.aio.Channel:
        channel = self._data_channels.get(address)
        if channel is None:
            self._link(address)  # Its end closes the channel.
            channel = self._data_channels[address] = open_channel(address, self._keyring)
        return channel

    def _retire_data_channel(self, address: str) -> None:
        self._tasks.spawn(self._data_channels.pop(address).close(_DRAIN_SECONDS))

    def _use_new_credentials(self) -> None:
        for address in list(self._data_channels):
            self._retire_data_channel(address)
