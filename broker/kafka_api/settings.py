"""Settings as Kafka's requests carry them, and those of Kafka's brokers whose value Skidway can state."""

from __future__ import annotations

from collections.abc import Mapping

from skidway.broker.config import NodeConfig
from skidway.broker.operations import TopicDefaults
from skidway.wire.errors import Code, Fault


def not_null(settings: Mapping[str, str | None]) -> dict[str, str]:
    given = {}
    for name, value in settings.items():
        if value is None:
            raise Fault(Code.INVALID_CONFIG, f"the setting {name[:100]!r} is null: give it a value, or leave it out")
        given[name] = value
    return given


def broker_settings(config: NodeConfig, topic_defaults: TopicDefaults) -> dict[str, str]:
    replicas, defaults = topic_defaults
    settings = {
        "auto.create.topics.enable": str(config.auto_create_topics).lower(),
        "broker.id": config.node_id,
        "default.replication.factor": replicas,
        "delete.topic.enable": "true",
        "log.cleanup.policy": defaults.cleanup_policy,
        "log.dirs": config.data_dir,
        "log.retention.bytes": defaults.retention_bytes,
        "log.retention.ms": defaults.retention_ms,
        "log.segment.bytes": defaults.segment_bytes,
        "message.max.bytes": defaults.max_message_bytes,
        "min.insync.replicas": defaults.min_insync_replicas,
        "node.id": config.node_id,
        "num.partitions": config.default_partitions,
    }
    return {name: str(value) for name, value in settings.items()}
