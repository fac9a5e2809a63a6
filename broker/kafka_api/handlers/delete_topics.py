"""DeleteTopics, by name or, from version 6, by id."""

from __future__ import annotations

from skidway.broker.kafka_api.changes import admin_deadline, change_each
from skidway.broker.kafka_api.errors import Error, Refusal, unknown_topic_id
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Denied
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.delete_topics import (
    DeletableTopicResult,
    DeleteTopicsRequest,
    DeleteTopicsResponse,
    DeleteTopicState,
)
from skidway.wire.kafka.schema import NO_ID


async def handle(session: Session, request: Request[DeleteTopicsRequest]) -> DeleteTopicsResponse:
    body, operations = request.body, session.operations
    deadline = admin_deadline(session, body.timeout_ms)

    async def delete(topic: DeleteTopicState) -> None:
        if (topic.name is None) == (topic.topic_id == NO_ID):
            raise Refusal(Error.INVALID_REQUEST, "give a topic's name or its id, and not both")
        if topic.name is not None:
            await operations.topics.delete(session.caller, topic.name, deadline)
            return
        topic_id = topic.topic_id.hex()
        name = (await operations.lookups.find_topic_names(session.caller, [topic_id], deadline)).get(topic_id)
        if name is None:
            raise unknown_topic_id(topic.topic_id)
        try:
            await operations.topics.delete(session.caller, name, deadline, topic_id=topic_id)
        except Denied:  # Its own message would give the name away.
            raise Refusal(Error.TOPIC_AUTHORIZATION_FAILED, "you may not delete the topic with this id") from None
        except Fault as fault:
            raise unknown_topic_id(topic.topic_id) if fault.code is Code.UNKNOWN_TOPIC else fault from None
        topic.name = name

    asked = body.topics or [DeleteTopicState(name) for name in body.topic_names]
    results = await change_each(asked, lambda topic: (topic.name, topic.topic_id), delete)
    return DeleteTopicsResponse(
        responses=[DeletableTopicResult(topic.name, topic.topic_id, error, text) for topic, error, text in results]
    )
