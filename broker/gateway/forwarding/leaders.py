"""What every request that is forwarded to a leader has in common."""

from __future__ import annotations

from skidway.broker.node.node import Node
from skidway.coordinator.metadata.image import BrokerState
from skidway.wire.errors import Code, Fault

REPLY_SECONDS = 3.0
"""How long a leader may take over an answer that it need not wait for."""


def is_fenced(node: Node, node_id: int) -> bool:
    broker = node.image.brokers.get(node_id)
    return broker is None or broker.state is BrokerState.FENCED


def ms_until(node: Node, deadline: float) -> int:
    return int(max(0.0, deadline - node.env.now()) * 1000)


def read_fault(leader: int, error: Exception) -> Fault:
    """The leader's own refusal of a read, or else one that can be retried."""
    if isinstance(error, Fault):
        return error
    return Fault(Code.UNAVAILABLE, f"the leader, node {leader}, does not answer: try again")
