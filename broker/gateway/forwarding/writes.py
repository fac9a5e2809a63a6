"""Forwards writes to one leader, in order on one stream.

No write is ever sent twice. If the stream breaks, a write that was still queued is certainly not written, and the
outcome of one that was sent is unknown.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Sequence
from contextlib import closing

from skidway.broker.node import rpc
from skidway.broker.node.environment import Stream
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer
from skidway.broker.node.waiting import Signal
from skidway.broker.node.writes import Write
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_QUEUED_BYTES = 32 * 1024 * 1024
"""Beyond it, those who have more to forward wait, and so stop reading from their clients."""

_CONNECT_SECONDS = 1.0
_COPIES_WHILE_SENT = 3  # The message, its encoding, and the transport's copy of that.

_ProduceStream = Stream[pb.ProduceStreamRequest, pb.ProduceStreamResponse]


class ProduceForwarder:
    def __init__(self, node: Node, leader: int) -> None:
        self.closed = False
        self._node = node
        self._leader = leader
        self._ids = itertools.count()
        self._unsent: deque[tuple[pb.ProduceStreamRequest, Sequence[Write], int]] = deque()
        self._unsent_memory = node.memory.forwarding.reserve()
        self._room = Signal()
        self._sent: dict[int, Sequence[Write]] = {}
        self._queued = Signal()
        self._task = node.tasks.spawn(self._run())

    async def wait_for_room(self, deadline: float) -> bool:
        """False if the deadline comes first, the stream ends, or too many are waiting already."""
        requests = self._node.memory.requests
        # Those who wait here hold their requests, and must leave memory for writes that can be carried out.
        if not self._has_room() and requests.used_bytes > requests.limit_bytes // 2:
            self._unsent_memory.pool.refusals += 1
            return False
        self._unsent_memory.pool.waits += not self._has_room()
        return await self._room.until(self._has_room, deadline) and not self.closed

    def _has_room(self) -> bool:
        """An empty queue always has, so that a frozen leader does not stop the writes to the others."""
        queued = self._unsent_memory
        return not self._unsent or (queued.size < MAX_QUEUED_BYTES and queued.pool.has_room())

    def send(self, request: pb.ProduceStreamRequest, writes: Sequence[Write], size: int) -> None:
        """`writes` has one for each batch, and gets the answers."""
        request.request_id = next(self._ids)
        self._unsent.append((request, writes, size))
        self._unsent_memory.resize(self._unsent_memory.size + size)
        self._queued.notify()
        if self.closed:  # While the request was being made.
            self.close()

    def close(self) -> None:
        self.closed = True
        self._task.cancel()
        unsent = Fault(Code.UNAVAILABLE, f"the leader, node {self._leader}, cannot be reached, so this try was refused")
        unknown = Fault(
            Code.OUTCOME_UNKNOWN,
            f"the leader, node {self._leader}, was lost before it answered; the write may be kept",
        )
        for _, writes, _ in self._unsent:
            for write in writes:
                write.finish(unsent)
        for writes in self._sent.values():
            for write in writes:
                write.finish(unknown)
        self._unsent.clear()
        self._sent.clear()
        self._unsent_memory.release()
        self._room.notify()

    async def _run(self) -> None:
        node = self._node
        try:
            # Connecting first keeps "certainly not written" possible for a leader that is already dead.
            async with asyncio.timeout(_CONNECT_SECONDS):
                address = node.membership.peers.address_of(self._leader)
                stream = await node.env.network.open_stream(address, rpc.PRODUCE_STREAM)
            with closing(stream):
                sending = node.tasks.spawn(self._send_requests(stream))
                try:
                    await self._receive_replies(stream)
                finally:
                    sending.cancel()
        except (Fault, ConnectionError, TimeoutError):
            pass  # `close` tells each write what is known of it.
        finally:
            self.close()

    async def _send_requests(self, stream: _ProduceStream) -> None:
        try:
            while await self._queued.until(lambda: self._unsent, math.inf):
                request, writes, size = self._unsent.popleft()
                self._unsent_memory.resize(self._unsent_memory.size - size)
                self._room.notify()
                if not writes[0].done:  # Otherwise it has timed out, or its caller has left.
                    self._sent[request.request_id] = writes
                    with self._unsent_memory.pool.reserve(_COPIES_WHILE_SENT * size):
                        await stream.send(request)
                del request  # It may be long until the next.
        except (Fault, ConnectionError):
            pass  # The replies that have arrived are still read, and then the receiving fails too.

    async def _receive_replies(self, stream: _ProduceStream) -> None:
        while True:
            response = await stream.receive()
            pacer = Pacer()
            for write, result in zip(self._sent[response.request_id], response.results, strict=True):
                if pacer.spend():
                    await pacer.give_way()
                write.base_offset = result.base_offset
                if result.HasField("append_time_ms"):
                    write.append_time_ms = result.append_time_ms
                write.finish(Fault.from_proto(result.error) if result.HasField("error") else None)
            del self._sent[response.request_id]  # Only now, so that a `close` meanwhile answers the rest.
