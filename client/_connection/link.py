"""One connection to one address. This module alone touches gRPC: what leaves it is a reply or a Fault.

A link never reconnects. Its owner retires it and makes another, which sidesteps gRPC's reconnect backoff and means that
what was learnt about the other end holds for as long as the link is `trusted`.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from skidway.client._connection import native
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import spawn
from skidway.client._credentials import Credentials
from skidway.v1 import access_pb2, admin_pb2, broker_pb2, group_pb2, mirror_pb2, queue_pb2, search_pb2, transaction_pb2
from skidway.wire.errors import Code, Fault
from skidway.wire.fields import serialize
from skidway.wire.hosts import dials_this_machine
from skidway.wire.status import fault_in

Reply = TypeVar("Reply", bound=Message)

MAX_MESSAGE_BYTES = 64 * 1024 * 1024

_PATHS = {
    method.input_type.name: f"/{service.full_name}/{method.name}"
    for module in (access_pb2, admin_pb2, broker_pb2, group_pb2, mirror_pb2, queue_pb2, search_pb2, transaction_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_KNOWN_CAUSES = {
    "refused": "connection refused",
    "errors resolving": "host name not found",
    "dns resolution": "host name not found",
    "lookup failed": "host name not found",
    "reset by peer": "connection reset",
    "socket closed": "connection closed",
    "http/1": "it speaks HTTP, not gRPC",
    "http1.x": "it speaks HTTP, not gRPC",
}
_WRONG_HOST = "its certificate does not bear this host, so dial it by a name that it does"
_TLS_CAUSES = {
    "certificate has expired": "its certificate has expired, so renew it",
    "certificate_verify_failed": "its certificate is not trusted, so give this client the CA that signed it",
    "verification check failed": _WRONG_HOST,
    "not in peer certificate": _WRONG_HOST,  # As older releases of gRPC put it.
    "wrong_version_number": "it does not use TLS, so leave out the CA and the credentials or turn TLS on there",
}

_open_links: set[Link] = set()
_holding_back = False
# gRPC stops its threads when its last channel goes, and Python cannot start them again while it is exiting.
_newest_channel: list[grpc.aio.Channel] = []


class Lost(Fault):
    """No broker's answer came, so a write may or may not have happened."""

    def __init__(self, address: str, cause: str, *, silent: bool = False) -> None:
        super().__init__(Code.TIMED_OUT if silent else Code.OUTCOME_UNKNOWN, f"{address}: {cause}")
        self.silent = silent


class Untrusted(Lost):
    """TLS failed in a way that trying again will not mend. Another address may still work."""


def open_channel(address: str, credentials: Credentials | None) -> grpc.aio.Channel:
    """Every channel of the client is made here."""
    options: list[tuple[str, Any]] = [
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # A shared pool would hand a new channel the old one's backoff.
        ("grpc.use_local_subchannel_pool", 1),
        # Only the caller knows whether a call may be repeated.
        ("grpc.enable_retries", 0),
    ]
    if dials_this_machine(address.rpartition(":")[0]):
        options.append(("grpc.enable_http_proxy", 0))
    # Without the scheme, a host called "unix" or "dns" would be taken for one.
    target = f"dns:///{address}"
    if credentials is None:
        return grpc.aio.insecure_channel(target, options=options)
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(credentials.ca), options=options)


def _translate(address: str, error: grpc.aio.AioRpcError) -> Fault:
    details = error.details() or error.code().name
    if (fault := fault_in(error.trailing_metadata())) is not None:
        return fault
    match error.code():
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return Lost(address, "no answer", silent=True)
        case grpc.StatusCode.UNIMPLEMENTED:
            return Fault(Code.INVALID_ARGUMENT, f"{address} is not a Skidway broker, or is too old for this call")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Fault(Code.LIMIT_EXCEEDED, f"{address}: {details}")
    lowered = details.lower()
    for sign, cause in _TLS_CAUSES.items():
        if sign in lowered:
            return Untrusted(address, cause)
    return Lost(address, next((cause for sign, cause in _KNOWN_CAUSES.items() if sign in lowered), details))


class Link:
    """A channel, and who answered on it."""

    def __init__(self, address: str, credentials: Credentials | None) -> None:
        self.address = address
        self.credentials = credentials
        self.direct_port: broker_pb2.DirectPort | None = None
        self.node_id: int | None = None
        self.answered_at = 0.0
        self.retired = False
        self._channel: grpc.aio.Channel | None = None
        self._users = 0
        self._borrowers: set[asyncio.Task[None]] = set()
        if not _holding_back:
            with native.real_threads_in(cygrpc):  # The first channel starts gRPC's polling thread.
                self._channel = open_channel(address, credentials)
            _newest_channel[:] = [self._channel]
            _open_links.add(self)

    @property
    def connected(self) -> bool:
        return self._channel is not None and self._channel.get_state() is grpc.ChannelConnectivity.READY

    @property
    def trusted(self) -> bool:
        """Whether a broker of our cluster has answered here, on a connection that is still up."""
        return self.node_id is not None and not self.retired and self.connected

    async def call(self, request: Message, reply: type[Reply], timeout: float) -> Reply:
        """Makes the unary call that takes this type of request. Raises Fault."""
        self._users += 1
        try:
            answer = await self._begin_call(request, reply, timeout)
            if answer is not None:
                return answer
            fault: BaseException = Lost(self.address, "its reply is not Skidway's")
        except grpc.aio.AioRpcError as error:
            fault = _translate(self.address, error)
        except asyncio.CancelledError:
            # A new exception, because a cancelled task keeps this one, whose traceback holds the call.
            fault = asyncio.CancelledError() if _cancelling() else Lost(self.address, "connection closed")
        finally:
            self._release()
        raise fault

    def _begin_call(self, request: Message, reply: type[Reply], timeout: float) -> Awaitable[Reply | None]:
        """Apart from `call`, so that no object of gRPC's is ever a local there.

        A traceback would keep it alive, and gRPC's threads with it, which survive neither a fork nor Python's exit.
        Clearing the local is not enough: an older gRPC copies the locals of waiting tasks whenever a channel closes.
        """
        invoke = self._require_channel().unary_unary(_PATHS[request.DESCRIPTOR.name], serialize, reply.FromString)
        return invoke(request, timeout=native.grpc_timeout(timeout), metadata=self._metadata())

    def lend_to(self, task: asyncio.Task[None]) -> None:
        """For a task with a connection of its own. The link stays open for it, and closing the link cancels it."""
        self._users += 1
        self._borrowers.add(task)
        task.add_done_callback(self._borrowers.discard)
        task.add_done_callback(lambda _: self._release())

    def retire(self) -> None:
        """Takes no more work, and closes once the calls and streams on it have ended."""
        self.retired = True
        if not self._users and self._channel is not None:
            spawn(self.close())

    async def close(self) -> None:
        """Closes now. Calls and streams on it fail with Lost."""
        self.retired = True
        channel, self._channel = self._channel, None
        _open_links.discard(self)
        self.direct_port = None
        for task in self._borrowers:
            task.get_loop().call_soon(task.cancel)  # One more turn lets it begin, so that it can tell its owner.
        if channel is not None:
            await channel.close(None)
        if self._borrowers:  # Or a fork could come before their sockets are closed.
            await asyncio.wait(self._borrowers)

    def _metadata(self) -> tuple[tuple[str, str], ...] | None:
        return None if self.credentials is None else self.credentials.metadata(self.address)

    def _require_channel(self) -> grpc.aio.Channel:
        if self._channel is None:
            raise Lost(self.address, "connection closed")
        return self._channel

    def _release(self) -> None:
        self._users -= 1
        if self.retired:
            self.retire()


class Stream(Generic[Reply]):
    """A two-way stream. `on_reply` gets each reply, and `on_end` is called once unless the owner closes it first."""

    def __init__(
        self,
        link: Link,
        request: type[Message],
        reply: type[Reply],
        on_reply: Callable[[Reply], None],
        on_end: Callable[[Fault], None],
    ) -> None:
        self.link = link
        self._outbox: deque[tuple[Message | bytes, Callable[[], None] | None]] = deque()
        self._filled = asyncio.Event()
        self._task = spawn(self._run(_PATHS[request.DESCRIPTOR.name], reply, on_reply, on_end))
        link._users += 1
        self._task.add_done_callback(lambda _: link._release())

    def send(self, request: Message | bytes, on_sent: Callable[[], None] | None = None) -> None:
        """Queues a request. The owner bounds the queue, by limiting how many requests are unanswered."""
        self._outbox.append((request, on_sent))
        self._filled.set()

    def close(self) -> None:
        self._task.cancel()

    async def _run(
        self, path: str, reply: type[Reply], on_reply: Callable[[Reply], None], on_end: Callable[[Fault], None]
    ) -> None:
        address = self.link.address
        fault: Fault = Lost(address, "connection closed")
        if self.link._channel is not None:
            call = self.link._channel.stream_stream(path, serialize, reply.FromString)(metadata=self.link._metadata())
            writer = spawn(self._write(call))
            try:
                while isinstance(answer := await call.read(), reply):
                    self.link.answered_at = monotonic()
                    on_reply(answer)
            except grpc.aio.AioRpcError as error:
                fault = _translate(address, error)
            except asyncio.CancelledError:
                if _cancelling():
                    return
            finally:
                writer.cancel()
                call.cancel()
        if not _cancelling():
            on_end(fault)

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, Any]) -> None:
        try:
            while True:
                await self._filled.wait()
                self._filled.clear()
                while self._outbox:
                    request, on_sent = self._outbox.popleft()
                    await call.write(request)
                    if on_sent is not None:
                        on_sent()
        except (grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError, asyncio.CancelledError):
            return  # The reader learns why the call ended.


def _cancelling() -> bool:
    """Tells our task being cancelled from gRPC cancelling its call, which raises the same exception."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def grpc_is_running() -> bool:
    """Whether the thread that grpc.aio keeps for as long as it has any channel, call or server is there."""
    return any("_poll_wrapper" in name for name in native.thread_names())


async def release_grpc(timeout: float) -> None:
    """Lets go of every gRPC object in this process's clients. Those still open connect again when they need to."""
    deadline = monotonic() + timeout
    for attempt in range(5):
        _newest_channel.clear()
        for link in list(_open_links):
            await link.close()
        await asyncio.sleep(0.002 * 3**attempt)  # Cancelled calls have to be reported back before they can be freed.
        if grpc_is_running():
            gc.collect()
        if not grpc_is_running() or monotonic() > deadline:
            return


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Links made meanwhile are closed from the start."""
    global _holding_back
    _holding_back = True
    try:
        yield
    finally:
        _holding_back = False


def forget_all() -> list[object]:
    """For a forked child. Returns the parent's links, which must be neither used nor freed."""
    global _holding_back
    _holding_back = False
    inherited: list[object] = [*_open_links, *_newest_channel]
    _open_links.clear()
    _newest_channel.clear()
    return inherited
