"""Forwards a fetch to one leader, where it waits for records.

The wait ends early if the reader cuts it short, and the leader then answers with what it has. It also ends if the
leader is fenced: a silent one would otherwise keep the reader from its successor until the connection timed out.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from skidway.broker.gateway import messages
from skidway.broker.gateway.forwarding.leaders import REPLY_SECONDS, is_fenced, ms_until, read_fault
from skidway.broker.node import rpc
from skidway.broker.node.environment import Stream
from skidway.broker.node.fetching import MEMORY_WAIT_SECONDS, reply_allowance
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced_map
from skidway.broker.node.partitions import FetchDeadline, Fetched, Position
from skidway.broker.node.waiting import start_optional
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Fault

MAX_FORWARDED_BYTES = 4 * 1024 * 1024
"""For one fetch from one leader. No budget counts a reply while it is on its way here."""


class FetchForwarder:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._waiting: dict[int, dict[asyncio.Timeout, None]] = {}
        node.on_image(self._end_fetches_from_fenced)

    async def fetch(
        self, leader: int, positions: list[Position], min_bytes: int, max_bytes: int, fetch_deadline: FetchDeadline
    ) -> list[Fetched]:
        """Nothing is reserved while the leader waits for records. A reply that does not fit is asked for again."""
        replies, give_up_at = self._node.memory.replies, None
        while True:
            allowed = min(max_bytes, MAX_FORWARDED_BYTES, max(reply_allowance(replies), 1))
            results = await self._fetch_once(leader, positions, min_bytes, allowed, fetch_deadline)
            size = sum(len(result.batches) for result in results)
            if not size or replies.has_room(size):
                return results
            del results
            give_up_at = give_up_at or self._node.env.now() + MEMORY_WAIT_SECONDS
            if self._node.env.now() >= give_up_at or not await replies.wait_for_room(give_up_at):
                refusal = replies.refusal()
                return [Fetched(fault=refusal) for _ in positions]

    async def _fetch_once(
        self, leader: int, positions: list[Position], min_bytes: int, max_bytes: int, fetch_deadline: FetchDeadline
    ) -> list[Fetched]:
        wanted = await paced_map(messages.position_message, positions)
        deadline = fetch_deadline.at
        request = pb.FetchStreamRequest(
            positions=wanted,
            min_bytes=min_bytes,
            max_bytes=max_bytes,
            partition_max_bytes=max(position.max_bytes for position in positions),
            max_wait_ms=ms_until(self._node, deadline),
            leader_only=True,
            isolation=messages.isolation_message(positions[0].committed),  # One fetch has one isolation.
        )
        node = self._node
        try:
            async with self._until_fenced(leader):
                async with asyncio.timeout(REPLY_SECONDS):
                    address = node.membership.peers.address_of(leader)
                    stream = await node.env.network.open_stream(address, rpc.FETCH_STREAM)
                with closing(stream):
                    response = await _fetch_over(stream, request, deadline, fetch_deadline)
        except (Fault, ConnectionError, TimeoutError) as error:
            fault = read_fault(leader, error)
            return [Fetched(fault=fault) for _ in positions]
        return await paced_map(messages.fetched_from, response.results)

    @asynccontextmanager
    async def _until_fenced(self, leader: int) -> AsyncIterator[None]:
        """Raises `TimeoutError` once the leader is fenced, which may have happened since it was chosen."""
        if is_fenced(self._node, leader):
            raise TimeoutError
        waiting = self._waiting.setdefault(leader, {})
        async with asyncio.timeout(None) as timeout:
            waiting[timeout] = None
            try:
                yield
            finally:
                del waiting[timeout]

    def _end_fetches_from_fenced(self) -> None:
        for leader in [leader for leader in self._waiting if is_fenced(self._node, leader)]:
            for timeout in self._waiting.pop(leader):
                timeout.reschedule(self._node.env.now())


async def _fetch_over(
    stream: Stream[pb.FetchStreamRequest, pb.FetchStreamResponse],
    request: pb.FetchStreamRequest,
    deadline: float,
    fetch_deadline: FetchDeadline,
) -> pb.FetchStreamResponse:
    """The request says to wait until `deadline`. The reader may have cut that short at any time since it was made."""
    reply = start_optional(stream.receive())
    reply.add_done_callback(lambda _: fetch_deadline.signal.notify())
    try:
        async with asyncio.timeout(REPLY_SECONDS):
            await stream.send(request)
        await fetch_deadline.signal.until(lambda: reply.done() or fetch_deadline.at < deadline, deadline)
        async with asyncio.timeout(REPLY_SECONDS):
            if not reply.done() and fetch_deadline.at < deadline:
                await stream.send(pb.FetchStreamRequest())  # A further request ends the wait, and loses no answer.
            return await reply
    finally:
        reply.cancel()
