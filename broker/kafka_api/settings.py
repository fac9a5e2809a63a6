"""Kafka's settings that Skidway has no knob for, but whose value it can state."""

from __future__ import annotations

from collections.abc import Mapping

from skidway.broker.config import NodeConfig
from skidway.broker.operations import TopicDefaults
from skidway.wire.errors import Code, Fault
from skidway.wire.validation import MAX_TIMESTAMP_AHEAD_MS

FIXED = {
    "compression.type": "producer",
    "message.timestamp.after.max.ms": str(MAX_TIMESTAMP_AHEAD_MS),
    "message.timestamp.type": "CreateTime",
    "unclean.leader.election.enable": "false",
}
"""Of every topic. Tools set some of them as a matter of course, so these very values are accepted."""


def adjustable(settings: Mapping[str, str | None]) -> dict[str, str]:
    """The settings without those that ask for what is so anyway."""
    kept = {}
    for name, value in settings.items():
        if value is None:
            raise Fault(Code.INVALID_CONFIG, f"the setting {name[:100]!r} is null: give it a value, or leave it out")
        if name not in FIXED:
            kept[name] = value
        elif value.strip().lower() != FIXED[name].lower():
            raise Fault(Code.INVALID_CONFIG, f"{name} is always {FIXED[name]} on Skidway: leave it out")
    return kept


def broker_settings(config: NodeConfig, topic_defaults: TopicDefaults) -> dict[str, str]:
    replicas, defaults = topic_defaults
    settings = {
        "auto.create.topics.enable": str(config.auto_create_topics).lower(),
        "default.replication.factor": replicas,
        "delete.topic.enable": "true",
        "log.cleanup.policy": defaults.cleanup_policy,
        "log.retention.bytes": defaults.retention_bytes,
        "log.retention.ms": defaults.retention_ms,
        "log.segment.bytes": defaults.segment_bytes,
        "message.max.bytes": defaults.max_message_bytes,
        "min.insync.replicas": defaults.min_insync_replicas,
        "num.partitions": 1,
    }
    return {name: str(value) for name, value in settings.items()}
