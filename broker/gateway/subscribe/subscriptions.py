"""Admits subscriptions to this node: each must be valid, and there are only so many at once."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.groups.requests import GroupRequests
from skidway.broker.gateway.records.requests import FindTopic
from skidway.broker.gateway.subscribe.fetcher import MAX_DELIVERY_BYTES
from skidway.broker.gateway.subscribe.subscription import Subscription
from skidway.broker.node.node import Node
from skidway.coordinator.groups import Heartbeat, check_heartbeat
from skidway.v1 import group_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_SUBSCRIPTIONS = 1000

_MAX_WINDOW = 64


class Subscriptions:
    def __init__(self, node: Node, router: PartitionRouter, groups: GroupRequests) -> None:
        self._node = node
        self._router = router
        self._groups = groups
        self._count = 0

    async def serve(
        self,
        asked: pb.Subscription,
        acks: AsyncIterator[pb.SubscribeRequest],
        write: Callable[[pb.SubscribeResponse], Awaitable[None]],
        deadline: float,
        on_start: Callable[[], Awaitable[None]] | None = None,
        find_topic: FindTopic | None = None,
    ) -> None:
        """Until the client closes its side or the subscription fails. `deadline` bounds only finding the topics.

        `on_start` is called once the subscription is accepted, before the first reply is written.
        """
        if self._count >= MAX_SUBSCRIPTIONS:
            raise Fault(
                Code.LIMIT_EXCEEDED,
                f"node {self._node.node_id} serves {MAX_SUBSCRIPTIONS} subscriptions, which is the limit: "
                "subscribe through another broker",
            )
        _check(asked)
        self._count += 1
        try:
            for name in asked.topics:
                await (find_topic or self._node.admin.find_topic)(name, deadline)
            if on_start is not None:
                await on_start()
            await Subscription(self._node, self._router, self._groups, asked).run(acks, write)
        finally:
            self._count -= 1


def _check(asked: pb.Subscription) -> None:
    check_heartbeat(
        Heartbeat(
            group=asked.group,
            member_id="-",
            epoch=0,
            topics=tuple(asked.topics),
            session_timeout_ms=asked.session_timeout_ms,
            processing_timeout_ms=asked.processing_timeout_ms,
            instance_id=asked.instance_id,
            client_name=asked.client_name,
        )
    )
    limits = {"window": _MAX_WINDOW, "max_bytes": MAX_DELIVERY_BYTES, "max_records": 2**31 - 1, "start": pb.EDGE_LATEST}
    for name, most in limits.items():
        if not 0 <= (value := getattr(asked, name)) <= most:
            raise Fault(Code.INVALID_ARGUMENT, f"{name} is {value}: use 1 to {most:,}, or leave it unset")
