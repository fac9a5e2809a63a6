"""What a front end may know of its own broker without a caller: settings, clock and readiness, but no data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skidway.broker.node.node import Node
from skidway.broker.security.tls import Tls
from skidway.v1.broker_pb2 import DirectPort
from skidway.wire.errors import Fault


class ThisBroker:
    def __init__(self, node: Node, tls: Tls | None) -> None:
        self.config = node.config
        self.tls = tls
        self.now = node.env.now
        self.offload = node.env.offload
        self.compute = node.compute
        self.memory = node.memory
        self.spawn = node.tasks.spawn
        self.direct_port: DirectPort | None = None
        """Set once that port listens."""
        self._node = node

    @property
    def is_ready(self) -> bool:
        return self._node.is_ready

    @property
    def is_cut_off(self) -> bool:
        return self._node.membership.is_cut_off

    def why_not_in_sync(self) -> str:
        """Empty once the broker is well and has caught up, so that another may be stopped."""
        node = self._node
        if node.health.ailments:
            return "; ".join(node.health.ailments.values())
        if not node.is_recovered:
            return "recovering its logs"
        if not node.is_ready:
            return "not a live broker yet"
        return "" if node.is_in_sync else "catching up with the leaders"

    def on_metadata(self, watcher: Callable[[], None]) -> None:
        self._node.on_image(watcher)

    def random_id(self) -> str:
        return self._node.env.random_id()

    @contextmanager
    def count_direct_stream(self, method: str) -> Iterator[None]:
        """For the metrics."""
        self._node.meters.direct_streams[method] += 1
        try:
            yield
        finally:
            self._node.meters.direct_streams[method] -= 1

    def count_request(self, name: str, seconds: float, fault: Fault | None) -> None:
        """For the metrics."""
        self._node.meters.requests[name].observe(seconds, fault)
