"""The one-way stream of control messages to one node: heartbeats, Raft, and requests to the controller.

When the stream breaks, the address is dialled again at once with a bare socket. Unlike gRPC's status, that tells for
certain whether the port refuses connections, which is the quickest sign that the process has died.
"""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from collections.abc import Sequence

import grpc
import structlog

from skidway.broker.config import NodeError, parse_address
from skidway.broker.node.environment import LinkWatcher
from skidway.broker.node.waiting import Signal
from skidway.broker.peers.channels import open_channel
from skidway.broker.security.keyring import Keyring
from skidway.internal.v1 import peer_pb2, peer_pb2_grpc

_REDIAL_SECONDS = 0.1
_CONNECT_SECONDS = 1.0
_IDLE_SECONDS = 10.0
_QUEUE_MESSAGES = 128
_COMPLAINT_SECONDS = 10.0

log = structlog.get_logger()


class ControlLink:
    def __init__(self, address: str, watchers: Sequence[LinkWatcher], keyring: Keyring) -> None:
        self._address = address
        self._keyring = keyring
        self._complain_at = 0.0
        self._watchers = watchers
        self._loop = asyncio.get_running_loop()
        self._queue: deque[peer_pb2.LinkRequest] = deque(maxlen=_QUEUE_MESSAGES)
        self._signal = Signal()
        self._used_at = self._loop.time()

    def send(self, message: peer_pb2.LinkRequest) -> None:
        self._used_at = self._loop.time()
        self._queue.append(message)
        self._signal.notify()

    async def run(self) -> None:
        """Until nothing has been sent for a while."""
        pause = 0.0
        while not self._is_idle():
            began = self._loop.time()
            if await self._dial():
                await self._stream()
            # A dying process may close a connection just before its listening socket, so the first pauses are short.
            pause = 0.0 if self._loop.time() - began > 1 else min(_REDIAL_SECONDS, max(0.005, 2 * pause))
            await asyncio.sleep(pause)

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

    async def _stream(self) -> None:
        async with open_channel(self._address, self._keyring) as channel:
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
