"""CreateTopics. From version 5 the reply describes each topic as it was made, or as it would be."""

from __future__ import annotations

from contextlib import suppress

from skidway.broker.kafka_api.changes import admin_deadline, change_each
from skidway.broker.kafka_api.configs import topic_settings
from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.settings import not_null
from skidway.broker.operations import Topic, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.create_topics import (
    CreatableTopic,
    CreatableTopicConfigs,
    CreatableTopicResult,
    CreateTopicsRequest,
    CreateTopicsResponse,
)
from skidway.wire.kafka.schema import NO_ID

_DEFAULT = -1
_FIRST_WITH_DESCRIPTION = 5


async def handle(session: Session, request: Request[CreateTopicsRequest]) -> CreateTopicsResponse:
    body, operations = request.body, session.operations
    deadline = admin_deadline(session, body.timeout_ms)
    default_partitions = operations.this_broker.config.default_partitions
    made: dict[str, Topic] = {}

    async def create(topic: CreatableTopic) -> None:
        partitions = default_partitions if topic.num_partitions == _DEFAULT else topic.num_partitions
        replicas = None if topic.replication_factor == _DEFAULT else topic.replication_factor
        if assignments := _assignments(topic):
            partitions, replicas = len(assignments), len(assignments[0])
        settings = not_null({setting.name: setting.value for setting in topic.configs})
        await operations.topics.create(
            session.caller,
            topic.name,
            partitions,
            replicas,
            settings,
            deadline,
            assignments=assignments,
            dry_run=body.validate_only,
        )
        if request.version < _FIRST_WITH_DESCRIPTION:
            return
        with suppress(Fault):  # It was made, even if somebody has deleted it since.
            if body.validate_only:
                made[topic.name] = operations.lookups.plan_topic(
                    session.caller, topic.name, partitions, replicas, settings
                )
            else:
                made[topic.name] = await operations.topics.find(session.caller, topic.name, deadline)

    response = CreateTopicsResponse()
    async for topic, error, message in paced(await change_each(body.topics, lambda topic: topic.name, create)):
        result = CreatableTopicResult(topic.name, error_code=error, error_message=message)
        if topic.name in made:
            _describe(result, made[topic.name])
        response.topics.append(result)
    return response


def _assignments(topic: CreatableTopic) -> list[list[int]]:
    if topic.assignments and (topic.num_partitions, topic.replication_factor) != (_DEFAULT, _DEFAULT):
        raise Refusal(Error.INVALID_REQUEST, "with an assignment, the numbers of partitions and replicas must be -1")
    ordered = sorted(topic.assignments, key=lambda assignment: assignment.partition_index)
    if any(assignment.partition_index != index for index, assignment in enumerate(ordered)):
        raise Refusal(Error.INVALID_REPLICA_ASSIGNMENT, f"assign each of partitions 0 to {len(ordered) - 1} once")
    return [assignment.broker_ids for assignment in ordered]


def _describe(result: CreatableTopicResult, topic: Topic) -> None:
    result.topic_id = bytes.fromhex(topic.id) or NO_ID
    result.num_partitions, result.replication_factor = len(topic.partitions), topic.replica_count
    result.configs = [CreatableTopicConfigs(s.name, s.value, s.is_read_only, s.source) for s in topic_settings(topic)]
