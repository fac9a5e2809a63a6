"""CreateTopics, DeleteTopics and CreatePartitions. Any broker serves them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.session import DEFAULT_TIMEOUT, Session
from skidway.broker.kafka_api.settings import adjustable
from skidway.broker.operations import attempt_each
from skidway.wire.errors import Code, Fault

_DEFAULT = -1


async def change_each(
    items: Sequence[Any], name_of: Callable[[Any], Hashable], change: Callable[[Any], Awaitable[object]]
) -> list[tuple[Any, Struct]]:
    """Each distinct item with its `error_code` and `error_message`. One that is named twice is left alone."""
    times = Counter(map(name_of, items))
    distinct = list({name_of(item): item for item in items}.values())

    async def change_once(item: Any) -> None:
        if times[name_of(item)] > 1:
            raise Refusal(Error.INVALID_REQUEST, "the request names it twice: name it once")
        await change(item)

    return [
        (item, Struct(error_code=admin_error(fault), error_message=message_of(fault)))
        for item, fault in zip(distinct, await attempt_each(distinct, change_once), strict=True)
    ]


def admin_error(fault: Fault | None) -> Error:
    return Error.REQUEST_TIMED_OUT if fault is not None and fault.code is Code.UNAVAILABLE else error_of(fault)


async def create_topics(session: Session, request: Request) -> Struct:
    deadline = _deadline(session, request)

    async def create(topic: Any) -> None:
        _refuse_placement(topic.assignments)
        await session.operations.topics.create(
            session.caller,
            topic.name,
            1 if topic.num_partitions == _DEFAULT else topic.num_partitions,
            None if topic.replication_factor == _DEFAULT else topic.replication_factor,
            adjustable({setting.name: setting.value for setting in topic.configs}),
            deadline,
            dry_run=request.body.validate_only,
        )

    results = await change_each(request.body.topics, lambda topic: topic.name, create)
    return Struct(topics=[Struct(name=topic.name, **vars(outcome)) for topic, outcome in results])


async def delete_topics(session: Session, request: Request) -> Struct:
    deadline = _deadline(session, request)

    async def delete(name: str) -> None:
        await session.operations.topics.delete(session.caller, name, deadline)

    results = await change_each(request.body.topic_names, str, delete)
    return Struct(responses=[Struct(name=name, **vars(outcome)) for name, outcome in results])


async def create_partitions(session: Session, request: Request) -> Struct:
    deadline = _deadline(session, request)

    async def grow(topic: Any) -> None:
        _refuse_placement(topic.assignments)
        await session.operations.topics.add_partitions(
            session.caller, topic.name, topic.count, deadline, dry_run=request.body.validate_only
        )

    results = await change_each(request.body.topics, lambda topic: topic.name, grow)
    return Struct(results=[Struct(name=topic.name, **vars(outcome)) for topic, outcome in results])


def _deadline(session: Session, request: Request) -> float:
    """Some clients send 0 for "do not wait". Waiting anyway tells them the outcome."""
    return session.deadline(request.body.timeout_ms / 1000 if request.body.timeout_ms > 0 else DEFAULT_TIMEOUT)


def _refuse_placement(assignments: Sequence[object] | None) -> None:
    if assignments:
        raise Refusal(
            Error.INVALID_REPLICA_ASSIGNMENT,
            "Skidway places replicas itself: give the numbers of partitions and replicas instead of an assignment",
        )
