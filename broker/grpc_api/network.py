"""Connections to other nodes.

Each address gets two: one for control messages, and one for records, so that a heartbeat never queues behind a
megabyte of batches. When the control stream breaks the address is dialled again at once with a bare socket, because
that, unlike gRPC's status, tells for certain whether the port refuses connections, and so whether the process is dead.
"""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError

from skidway.broker.config import NodeError, parse_address
from skidway.broker.grpc_api.tls import member_credentials
from skidway.broker.node.environment import LinkWatcher
from skidway.broker.node.waiting import Signal, Tasks
from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.security.keyring import Keyring
from skidway.internal.v1 import peer_pb2, peer_pb2_grpc
from skidway.v1 import replication_pb2

MAX_MESSAGE_BYTES = 64 * 1024 * 1024

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.service_config_disable_resolution", 1),
    # Without pings, a connection that a partition has cut would sit in TCP's back-off long after the partition heals.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
)
_REPLICATE = "/skidway.v1.ReplicationService/Replicate"
_REDIAL_SECONDS = 0.1
_CONNECT_SECONDS = 1.0
_IDLE_SECONDS = 10.0
_DRAIN_SECONDS = 65.0
_QUEUE_MESSAGES = 128
_COMPLAINT_SECONDS = 10.0

log = structlog.get_logger()


class GrpcNetwork:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        keyring.on_change(self._use_new_credentials)
        self._links: dict[str, _Link] = {}
        self._watchers: list[LinkWatcher] = []
        self._tasks = Tasks(lambda error: asyncio.get_running_loop().call_exception_handler({"exception": error}))

    def watch(self, watcher: LinkWatcher) -> None:
        self._watchers.append(watcher)

    def send(self, address: str, message: peer_pb2.LinkRequest) -> None:
        self._link(address).send(message)

    def channel(self, address: str) -> grpc.aio.Channel:
        """The connection for records and forwarded calls. Ask for it for each call: it is replaced after a failure."""
        return self._link(address).data_channel()

    def open_replication(self, address: str) -> _ReplicaStream:
        return _ReplicaStream(self.channel(address))

    async def close(self) -> None:
        await self._tasks.cancel()

    def _use_new_credentials(self) -> None:
        for link in self._links.values():
            link.retire_data_channel()

    def _link(self, address: str) -> _Link:
        link = self._links.get(address)
        if link is None:
            link = self._links[address] = _Link(address, self._watchers, self._tasks, self._keyring)
            self._tasks.spawn(self._keep(address, link))
        return link

    async def _keep(self, address: str, link: _Link) -> None:
        try:
            await link.run()
        finally:
            del self._links[address]
            await link.close()


class _Link:
    def __init__(self, address: str, watchers: list[LinkWatcher], tasks: Tasks, keyring: Keyring) -> None:
        self._address = address
        self._keyring = keyring
        self._complain_at = 0.0
        self._watchers = watchers
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._queue: deque[peer_pb2.LinkRequest] = deque(maxlen=_QUEUE_MESSAGES)
        self._signal = Signal()
        self._used_at = self._loop.time()
        self._data: grpc.aio.Channel | None = None

    def send(self, message: peer_pb2.LinkRequest) -> None:
        self._used_at = self._loop.time()
        self._queue.append(message)
        self._signal.notify()

    def data_channel(self) -> grpc.aio.Channel:
        if self._data is None:
            self._data = _open_channel(self._address, self._keyring)
        return self._data

    async def run(self) -> None:
        """Until nothing has been sent for a while."""
        pause = 0.0
        while not self._is_idle():
            began = self._loop.time()
            if await self._dial():
                self._renew_data_channel()
                await self._stream()
            # A dying process may close a connection just before its listening socket, so the first pauses are short.
            pause = 0.0 if self._loop.time() - began > 1 else min(_REDIAL_SECONDS, max(0.005, 2 * pause))
            await asyncio.sleep(pause)

    async def close(self) -> None:
        if self._data is not None:
            await self._data.close()

    def _is_idle(self) -> bool:
        return self._loop.time() - self._used_at > _IDLE_SECONDS

    async def _dial(self) -> bool:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await _connect(self._address)
        except ConnectionRefusedError:
            self._queue.clear()
            for watcher in self._watchers:
                watcher.link_refused(self._address)
            return False
        except (OSError, NodeError):
            self._queue.clear()
            return False
        for watcher in self._watchers:
            watcher.link_connected(self._address)
        return True

    def _renew_data_channel(self) -> None:
        """A new channel looks the name up again, and has no back-off to sit out."""
        if self._data is not None and self._data.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            self.retire_data_channel()

    def retire_data_channel(self) -> None:
        old, self._data = self._data, None
        if old is not None:
            self._tasks.spawn(old.close(_DRAIN_SECONDS))

    async def _stream(self) -> None:
        async with _open_channel(self._address, self._keyring) as channel:
            call = peer_pb2_grpc.PeerServiceStub(channel).Link()
            call.add_done_callback(lambda _: self._signal.notify())
            try:
                while not call.done() and not self._is_idle():
                    if self._queue:
                        await call.write(self._queue.popleft())
                    else:
                        await self._signal.wait(self._loop.time() + _IDLE_SECONDS)
            except (grpc.RpcError, asyncio.InvalidStateError):
                pass  # The caller dials again, which shows why it broke.
            if call.done() and not call.cancelled():
                await self._complain(call)

    async def _complain(self, call: grpc.aio.Call) -> None:
        """A node that is up and yet will not talk to this one stays so until an operator acts."""
        code, details = await call.code(), await call.details() or ""
        refused = code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
        untrusted = any(sign in details for sign in ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION", "erification"))
        if (refused or untrusted) and self._loop.time() >= self._complain_at:
            self._complain_at = self._loop.time() + _COMPLAINT_SECONDS
            remedy = "give every node TLS from the same CA, and the same --cluster-secret-file"
            log.error("cannot link to a node", address=self._address, reason=details, remedy=remedy)


class _ReplicaStream:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        encode = replication_pb2.ReplicateRequest.SerializeToString
        self._call: grpc.aio.StreamStreamCall[Any, Any] = channel.stream_stream(_REPLICATE, encode, None)()

    async def exchange(self, request: replication_pb2.ReplicateRequest) -> ReplicateReply:
        try:
            await self._call.write(request)
            response = await self._call.read()
        except (grpc.RpcError, asyncio.InvalidStateError) as error:
            raise ConnectionError(str(error)) from None
        except asyncio.CancelledError:
            if is_being_cancelled():
                raise
            raise ConnectionError("the channel was closed") from None
        if not isinstance(response, bytes):
            raise ConnectionError("the leader ended the stream")
        try:
            return ReplicateReply.decode(response)
        except (ValueError, IndexError, DecodeError) as error:
            raise ConnectionError(f"the leader's reply is malformed: {error}") from None

    def close(self) -> None:
        self._call.cancel()


def is_being_cancelled() -> bool:
    """gRPC raises `CancelledError` for a call whose channel was closed, though nobody has cancelled the task."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _open_channel(address: str, keyring: Keyring) -> grpc.aio.Channel:
    if credentials := member_credentials(keyring):
        return grpc.aio.secure_channel(f"dns:///{address}", credentials, options=_CHANNEL_OPTIONS)
    return grpc.aio.insecure_channel(f"dns:///{address}", options=_CHANNEL_OPTIONS)


async def _connect(address: str) -> None:
    """Raises `ConnectionRefusedError` only if no address of the host accepts, and one of them refuses."""
    loop = asyncio.get_running_loop()
    host, port = parse_address(address)
    errors: list[OSError] = []
    try:
        targets = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        targets = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, kind, protocol, _, target in targets:
        try:
            with socket.socket(family, kind, protocol) as probe:
                probe.setblocking(False)
                await loop.sock_connect(probe, target)
            return
        except OSError as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, ConnectionRefusedError)), errors[0])
