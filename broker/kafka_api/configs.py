"""What the requests about settings share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from skidway.broker.kafka_api.changes import change_each
from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.operations import KAFKA_DEFAULTS, Topic
from skidway.wire.kafka.messages import alter_configs, incremental_alter_configs

TOPIC, BROKER = 2, 4
FROM_TOPIC, FROM_BROKER, FROM_CLUSTER, FROM_START, FROM_DEFAULT = 1, 2, 3, 4, 5

_Resource = TypeVar("_Resource", alter_configs.AlterConfigsResource, incremental_alter_configs.AlterConfigsResource)


class Setting(NamedTuple):
    name: str
    value: str
    is_read_only: bool
    source: int


def topic_settings(topic: Topic) -> list[Setting]:
    return [
        Setting(name, value, False, FROM_TOPIC if name in topic.overrides else FROM_DEFAULT)
        for name, value in sorted((KAFKA_DEFAULTS | topic.settings).items())
    ]


async def alter_each(
    resources: Sequence[_Resource], alter: Callable[[_Resource], Awaitable[None]]
) -> list[tuple[Error, str | None, int, str]]:
    """For each distinct resource, the fields of its response."""

    async def check_and_alter(resource: _Resource) -> None:
        if resource.resource_type not in (TOPIC, BROKER):
            raise Refusal(Error.INVALID_REQUEST, "only topics and brokers have settings on Skidway")
        if len({setting.name for setting in resource.configs}) < len(resource.configs):
            raise Refusal(Error.INVALID_REQUEST, "the request names a setting twice: name each once")
        await alter(resource)

    results = await change_each(resources, lambda r: (r.resource_type, r.resource_name), check_and_alter)
    return [(error, text, resource.resource_type, resource.resource_name) for resource, error, text in results]
