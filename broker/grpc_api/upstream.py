"""Writes on their way to one other broker, in order on one stream. None is ever sent twice."""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Sequence

import grpc

from skidway.broker.node.waiting import Signal, Tasks
from skidway.broker.node.writes import Write
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import broker_pb2_grpc
from skidway.wire.errors import Code, Fault

MAX_QUEUED_BYTES = 32 * 1024 * 1024
"""Beyond it, those who have more to forward wait, and so stop reading from their clients."""

_CONNECT_SECONDS = 1.0


class Upstream:
    def __init__(self, node_id: int, channel: grpc.aio.Channel, tasks: Tasks) -> None:
        self.closed = False
        self._node_id = node_id
        self._channel = channel
        self._ids = itertools.count()
        self._unsent: deque[tuple[pb.ProduceStreamRequest, Sequence[Write], int]] = deque()
        self._unsent_bytes = 0
        self._room = Signal()
        self._sent: dict[int, Sequence[Write]] = {}
        self._signal = Signal()
        self._task = tasks.spawn(self._run())

    async def wait_for_room(self, deadline: float) -> bool:
        """False if the deadline comes first, or the stream ends."""
        return await self._room.until(lambda: self._unsent_bytes < MAX_QUEUED_BYTES, deadline) and not self.closed

    def send(self, request: pb.ProduceStreamRequest, writes: Sequence[Write], size: int) -> None:
        """`writes` has one for each batch, and gets the answers."""
        request.request_id = next(self._ids)
        self._unsent.append((request, writes, size))
        self._unsent_bytes += size
        self._signal.notify()

    def close(self) -> None:
        self.closed = True
        self._task.cancel()
        unsent = Fault(Code.UNAVAILABLE, f"the leader, node {self._node_id}, cannot be reached, so nothing was written")
        unknown = Fault(
            Code.OUTCOME_UNKNOWN,
            f"the leader, node {self._node_id}, was lost before it answered; the write may be kept",
        )
        for _, writes, _ in self._unsent:
            for write in writes:
                write.finish(unsent)
        for writes in self._sent.values():
            for write in writes:
                write.finish(unknown)
        self._unsent.clear()
        self._sent.clear()
        self._unsent_bytes = 0
        self._room.notify()

    async def _run(self) -> None:
        call = None
        try:
            # Connecting first keeps "certainly not written" possible for a leader that is already dead.
            async with asyncio.timeout(_CONNECT_SECONDS):
                while (state := self._channel.get_state(try_to_connect=True)) is not grpc.ChannelConnectivity.READY:
                    if state in (grpc.ChannelConnectivity.TRANSIENT_FAILURE, grpc.ChannelConnectivity.SHUTDOWN):
                        return
                    await self._channel.wait_for_state_change(state)
            call = broker_pb2_grpc.BrokerServiceStub(self._channel).ProduceStream(self._requests())
            async for response in call:
                for write, result in zip(self._sent.pop(response.request_id), response.results, strict=True):
                    write.base_offset = result.base_offset
                    write.finish(Fault.from_proto(result.error) if result.HasField("error") else None)
        except (grpc.RpcError, grpc.aio.UsageError, TimeoutError):
            pass  # `close` tells each write what is known of it.
        finally:
            if call is not None:
                call.cancel()
            self.close()

    async def _requests(self) -> AsyncIterator[pb.ProduceStreamRequest]:
        loop = asyncio.get_running_loop()
        while not self.closed:
            if not self._unsent:
                await self._signal.wait(loop.time() + 60)
                continue
            request, writes, size = self._unsent.popleft()
            self._unsent_bytes -= size
            self._room.notify()
            if not writes[0].done:
                self._sent[request.request_id] = writes
                yield request
