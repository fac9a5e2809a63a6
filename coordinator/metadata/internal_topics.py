"""The topics in which coordinators keep their state. Each is made on first use, and all have the same shape."""

from __future__ import annotations

from typing import NamedTuple

from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC

TRANSACTIONS_TOPIC = "__skidway_transactions"
QUEUES_TOPIC = "__skidway_queues"

PARTITIONS = 12
REPLICAS = 3
"""A smaller cluster gives them fewer, and they grow with it."""
SETTINGS = {"cleanup.policy": "compact", "segment.bytes": str(1024 * 1024)}
ALTERABLE = frozenset({"flush.messages", "flush.ms"})


class InternalTopic(NamedTuple):
    feature: str
    """What it serves, as in "<feature> needs feature level 2"."""
    level: int


INTERNAL_TOPICS = {
    COMMITS_TOPIC: InternalTopic("a group", 1),
    TRANSACTIONS_TOPIC: InternalTopic("a transaction", 2),
    QUEUES_TOPIC: InternalTopic("a queue", 2),
}
