"""`ProduceStream` or `FetchStream`, over the broker's direct port when that works, and over gRPC otherwise.

It changes from one to the other only while no request is unanswered, so requests keep their order. If either fails, the
stream ends as any stream may, and its owner repeats on a new one what was unanswered.
"""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic

from google.protobuf.message import DecodeError, Message

from skidway.client._connection import native
from skidway.client._connection.link import Link, Lost, Reply, Stream
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import spawn
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import Bytes
from skidway.wire.direct.dialling import DirectStream, Failures, dial, tls_context
from skidway.wire.errors import Fault
from skidway.wire.fields import delimited, tag

# How long requests are held back for a change to the direct port: for its first dial, or for gRPC's last replies.
_HOLD_SECONDS = 0.25
_BETWEEN_HOLDS_SECONDS = 5.0
_PROBE_SECONDS = 5.0
_BATCHES_TAG = tag(pb.ProduceStreamRequest.BATCHES_FIELD_NUMBER)
_BATCH_TAG = tag(pb.PartitionBatch.BATCH_FIELD_NUMBER)

_Batches = Sequence[Sequence[Bytes]]
_OnSent = Callable[[], None] | None

_failures = Failures()


class RecordStream(Generic[Reply]):
    """`on_reply` gets each reply, with its batches if they came beside it. `on_end` is as a `Stream`'s.

    Only a stream whose requests are `repeatable` uses the direct port, since nothing may be lost when that fails.
    """

    def __init__(
        self,
        link: Link,
        request: type[Message],
        reply: type[Reply],
        on_reply: Callable[[Reply, Sequence[Bytes] | None], None],
        on_end: Callable[[Fault], None],
        *,
        repeatable: bool = True,
    ) -> None:
        self.link = link
        self._request, self._reply, self._on_reply, self._on_end = request, reply, on_reply, on_end
        # The sockets of gevent and eventlet are not for another thread.
        self._may_go_direct = repeatable and socket.socket.__module__ == "socket"
        self._by_grpc: Stream[Reply] | None = None
        self._unanswered_by_grpc = 0
        self._direct: DirectStream | None = None
        self._task: asyncio.Task[None] | None = None
        self._held: list[tuple[Message, _Batches]] = []
        self._hold: asyncio.TimerHandle | None = None
        self._next_hold_at = 0.0

    def send(self, request: Message, batches: _Batches = (), on_sent: _OnSent = None) -> None:
        """`batches` are those of a `ProduceStreamRequest`, each in pieces. `on_sent` is for gRPC alone."""
        if self._direct is not None and not self._unanswered_by_grpc:
            return self._direct.send(request, batches)
        port = self.link.direct_port
        if self._direct is not None:
            # To a fetch, a further request is the way to end the wait of the first.
            if batches and monotonic() >= self._next_hold_at:
                self._begin_hold()
        elif self._task is None and self._may_go_direct and port and _failures.is_due(port.instance, monotonic()):
            self._task = spawn(self._run_direct(port))
            self.link.lend_to(self._task)
            if self._by_grpc is None and port.instance not in _failures:
                self._begin_hold()
        if self._hold is None:
            self._send_by_grpc(request, batches, on_sent)
        else:
            self._held.append((request, batches))

    def close(self) -> None:
        self._on_end = lambda _: None
        self._may_go_direct = False
        self._held.clear()
        self._end_hold()
        if self._by_grpc is not None:
            self._by_grpc.close()
        if self._task is not None:
            self._task.cancel()

    def _begin_hold(self) -> None:
        self._next_hold_at = monotonic() + _BETWEEN_HOLDS_SECONDS
        self._hold = asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._end_hold)

    def _end_hold(self) -> None:
        if self._hold is not None:
            self._hold.cancel()
        held, self._held, self._hold = self._held, [], None
        for request, batches in held:
            if self._direct is not None and not self._unanswered_by_grpc:
                self._direct.send(request, batches)
            else:
                self._send_by_grpc(request, batches, None)

    def _change_over_if_ready(self) -> None:
        if self._direct is not None and not self._unanswered_by_grpc:
            if self._by_grpc is not None:
                self._by_grpc.close()
                self._by_grpc = None
            self._end_hold()

    def _send_by_grpc(self, request: Message, batches: _Batches, on_sent: _OnSent) -> None:
        if self._by_grpc is None:
            self._by_grpc = Stream(self.link, self._request, self._reply, self._on_grpc_reply, self._end)
        self._unanswered_by_grpc += 1
        self._by_grpc.send(
            _joined(request, batches) if isinstance(request, pb.ProduceStreamRequest) else request, on_sent
        )

    def _on_grpc_reply(self, reply: Reply) -> None:
        self._unanswered_by_grpc -= 1
        self._change_over_if_ready()
        self._on_reply(reply, None)

    def _end(self, fault: Fault) -> None:
        on_end = self._on_end
        self.close()
        on_end(fault)

    async def _run_direct(self, port: pb.DirectPort) -> None:
        link, fault = self.link, Lost(self.link.address, "connection closed")
        try:
            try:
                direct = await self._dial(port)
            except ConnectionError:
                _failures.add(port.instance, monotonic())
                self._task = None
                return self._end_hold()
            try:
                self._direct, self._next_hold_at = direct, 0.0
                self._change_over_if_ready()
                while True:
                    frame = await direct.receive()
                    link.answered_at = monotonic()
                    self._on_reply(self._reply.FromString(frame.message), frame.batches)
                    del frame  # It may be long until the next.
            except (ConnectionError, DecodeError):
                _failures.add(port.instance, monotonic())
            except Fault as refusal:
                return self._end(refusal)
            finally:
                direct.close()
        except asyncio.CancelledError:
            pass  # The link was closed, or the stream, whose owner then hears nothing.
        self._end(fault)

    async def _dial(self, port: pb.DirectPort) -> DirectStream:
        address, credentials = self.link.address, self.link.credentials
        hello = pb.DirectHello(method=self._request.DESCRIPTOR.name.removesuffix("Request"), instance=port.instance)
        if credentials is None:
            return await dial(port, address, hello, None, self._answers, _resolve)
        hello.authorization = dict(credentials.metadata(address)).get("authorization", "")
        return await dial(port, address, hello, tls_context(credentials.ca), self._answers, _resolve)

    async def _answers(self) -> bool:
        try:
            await self.link.call(pb.MetadataRequest(), pb.MetadataResponse, _PROBE_SECONDS)
        except Fault as fault:
            return not (isinstance(fault, Lost) and fault.silent)
        return True


def _joined(request: pb.ProduceStreamRequest, batches: _Batches) -> bytes:
    pieces: list[Bytes] = []
    for where, batch in zip(request.batches, batches, strict=True):
        pieces += delimited(_BATCHES_TAG, [where.SerializeToString(), *delimited(_BATCH_TAG, batch)])
    request.ClearField("batches")
    return b"".join([request.SerializeToString(), *pieces])


async def _resolve(host: str) -> list[str]:
    """On a thread of its own: asyncio's pool would delay the program's exit, and takes no work during it."""
    with suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    loop, found, done = asyncio.get_running_loop(), list[str](), asyncio.Event()

    def look_up() -> None:
        with suppress(OSError, ValueError):
            found.extend(str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
        loop.call_soon_threadsafe(done.set)

    with suppress(RuntimeError):  # Python is exiting, and starts no more threads.
        native.start_thread(look_up, "skidway-resolve")
        await done.wait()
    return found
