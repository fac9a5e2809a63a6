"""AlterReplicaLogDirs. A broker has one directory, so this succeeds only where it asks for what is so already.

Kafka's tool for reassignments sends it when a plan names directories, as the plan that it prints for going back does.
"""

from __future__ import annotations

from skidway.broker.kafka_api.by_topic import by_topic
from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import LogDirectory, Topic, TopicPartition
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.alter_replica_log_dirs import (
    AlterReplicaLogDirPartitionResult,
    AlterReplicaLogDirsRequest,
    AlterReplicaLogDirsResponse,
    AlterReplicaLogDirTopicResult,
)


async def handle(session: Session, request: Request[AlterReplicaLogDirsRequest]) -> AlterReplicaLogDirsResponse:
    paths = {(t.name, p): asked.path for asked in request.body.dirs for t in asked.topics for p in t.partitions}
    operations, deadline = session.operations, session.deadline()
    try:
        directory = await operations.placement.log_directory(session.caller, deadline, to_alter=True)
        known = (await operations.topics.metadata(session.caller, None, deadline)).topics
        errors = {key: _outcome(directory, known.get(key[0]), key, path) for key, path in paths.items()}
    except Fault as fault:
        errors = dict.fromkeys(paths, admin_error(fault))
    topics = await by_topic(errors, AlterReplicaLogDirPartitionResult)
    return AlterReplicaLogDirsResponse(results=[AlterReplicaLogDirTopicResult(*topic) for topic in topics])


def _outcome(directory: LogDirectory, topic: Topic | Fault | None, key: TopicPartition, path: str) -> Error:
    if path != directory.path:
        return Error.LOG_DIR_NOT_FOUND
    if not isinstance(topic, Topic) or not 0 <= key[1] < len(topic.partitions):
        return Error.UNKNOWN_TOPIC_OR_PARTITION
    return Error.NONE if key in directory.sizes else Error.REPLICA_NOT_AVAILABLE
