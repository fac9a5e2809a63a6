"""Metrics and recent throughput. They name every topic and group, so they take read on the cluster."""

from __future__ import annotations

from skidway.broker.gateway import Gateway
from skidway.broker.node.node import Node
from skidway.broker.operations.activity import Activity
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource


class MonitoringOperations:
    def __init__(self, node: Node, gateway: Gateway, authorizer: Authorizer) -> None:
        self._node = node
        self._gateway = gateway
        self._authorizer = authorizer
        self._activity = Activity(node)

    def start(self) -> None:
        """Begins to take samples. A broker that has no port on which to show them is spared the work."""
        self._activity.start()

    async def metrics(self, caller: Caller) -> bytes:
        """In Prometheus's text format."""
        self._authorizer.check(caller, Action.READ, Resource.CLUSTER)
        from skidway.broker.operations.metrics import render_metrics  # Slow to import.

        return await render_metrics(self._node, self._activity, self._gateway)

    def throughput(self, caller: Caller) -> list[dict[str, float]]:
        self._authorizer.check(caller, Action.READ, Resource.CLUSTER)
        return list(self._activity.rates)
