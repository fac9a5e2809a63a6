"""Admits the steps of searches. Only a few run at a time, so that searching leaves the broker to its other work."""

from __future__ import annotations

import asyncio

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.limits import check_not_negative
from skidway.broker.gateway.search.step import SearchStep
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.v1 import search_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_RECORDS = 10_000
MAX_HEADERS = 16
MAX_TEXT_BYTES = 4096
STEPS_AT_ONCE = 2
MAX_WAITING_STEPS = 64


class SearchRequests:
    def __init__(self, node: Node, router: PartitionRouter) -> None:
        self._node = node
        self._router = router
        self._turns = asyncio.Semaphore(STEPS_AT_ONCE)
        self._waiting = 0

    async def search(self, request: pb.SearchRequest, deadline: float) -> pb.SearchResponse:
        await _check(request)
        node = self._node
        await node.admin.find_topic(request.topic, deadline)
        if self._waiting >= MAX_WAITING_STEPS:
            raise Fault(Code.UNAVAILABLE, f"node {node.node_id} has {self._waiting} searches waiting: try again")
        self._waiting += 1
        try:
            async with asyncio.timeout(deadline - node.env.now()), self._turns:
                topic, _ = node.partitions.locate(request.topic, 0, request.topic_id)
                with node.memory.replies.reserve() as held:
                    return await SearchStep(node, self._router, topic, request, held).run()
        except TimeoutError:
            raise Fault(
                Code.TIMED_OUT, f"node {node.node_id} did not get through the search in time: try again"
            ) from None
        finally:
            self._waiting -= 1


async def _check(request: pb.SearchRequest) -> None:
    check_not_negative(request, "max_per_partition", "max_records", "preview_bytes")
    for bound in (request.start, request.until):
        check_not_negative(bound, "offset")
    async for state in paced(request.ranges):
        check_not_negative(state, "start_offset", "end_offset", "found")
    for what, count, limit in [
        ("records in one reply", request.max_records, MAX_RECORDS),
        ("headers", len(request.headers), MAX_HEADERS),
        ("bytes of text", len(request.contains), MAX_TEXT_BYTES),
    ]:
        if count > limit:
            raise Fault(Code.LIMIT_EXCEEDED, f"the search asks for {count} {what}: ask for at most {limit}")
