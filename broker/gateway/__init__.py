"""Lets any broker answer any request, by doing the work that a Kafka client would do for itself.

It finds the leader or the coordinator and forwards to it, builds and decodes batches, measures a group's lag, and joins
a group on a subscriber's behalf. It checks no permissions, and it reaches other nodes only through the node's
`Environment`, so the simulator runs all of it.
"""

from __future__ import annotations

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.groups.requests import GroupRequests
from skidway.broker.gateway.mirrored_commits import MirroredCommits
from skidway.broker.gateway.queues.requests import QueueRequests
from skidway.broker.gateway.records.requests import RecordRequests
from skidway.broker.gateway.search.requests import SearchRequests
from skidway.broker.gateway.subscribe.subscriptions import Subscriptions
from skidway.broker.gateway.transactions import TransactionRequests
from skidway.broker.node.node import Node


class Gateway:
    """One for each node, shared by its front ends. Deadlines are readings of `node.env.now()`."""

    def __init__(self, node: Node) -> None:
        self.partitions = PartitionRouter(node)
        self.records = RecordRequests(node, self.partitions)
        self.search = SearchRequests(node, self.partitions)
        self.groups = GroupRequests(node, self.partitions)
        self.subscriptions = Subscriptions(node, self.partitions, self.groups)
        self.queues = QueueRequests(node, self.partitions)
        self.transactions = TransactionRequests(node)
        self.mirrored_commits = MirroredCommits(node, self.partitions, self.groups)
