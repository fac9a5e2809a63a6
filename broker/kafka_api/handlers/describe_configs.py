"""DescribeConfigs, of topics and of the broker that is asked."""

from __future__ import annotations

from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.configs import BROKER, FROM_DEFAULT, TOPIC, Setting, topic_settings
from skidway.broker.kafka_api.errors import Error, Refusal, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.settings import broker_settings
from skidway.broker.operations import paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_configs import (
    DescribeConfigsRequest,
    DescribeConfigsResourceResult,
    DescribeConfigsResponse,
    DescribeConfigsResult,
    DescribeConfigsSynonym,
)

_BOOLEAN, _STRING, _LONG, _LIST = 1, 2, 5, 7


async def handle(session: Session, request: Request[DescribeConfigsRequest]) -> DescribeConfigsResponse:
    body, deadline, response = request.body, session.deadline(), DescribeConfigsResponse()
    async for (kind, name), resource in paced({(r.resource_type, r.resource_name): r for r in body.resources}.items()):
        result = DescribeConfigsResult(Error.NONE, None, kind, name)
        response.results.append(result)
        try:
            settings = await _settings_of(session, kind, name, deadline)
        except Fault as fault:
            result.error_code, result.error_message = admin_error(fault), message_of(fault)
            continue
        keys = set(resource.configuration_keys or ())
        result.configs = [_entry(s, body.include_synonyms) for s in settings if not keys or s.name in keys]
    return response


async def _settings_of(session: Session, kind: int, name: str, deadline: float) -> list[Setting]:
    operations, config = session.operations, session.operations.this_broker.config
    if kind == TOPIC:
        return topic_settings(await operations.topics.find(session.caller, name, deadline))
    if kind == BROKER and name in ("", str(config.node_id)):
        defaults = await operations.cluster.topic_defaults(session.caller, deadline)
        values = broker_settings(config, defaults) if name else {}
        return [Setting(key, value, True, FROM_DEFAULT) for key, value in sorted(values.items())]
    raise Refusal(Error.INVALID_REQUEST, f"broker {config.node_id} describes the settings of topics and of itself only")


def _entry(setting: Setting, with_synonyms: bool) -> DescribeConfigsResourceResult:
    return DescribeConfigsResourceResult(
        name=setting.name,
        value=setting.value,
        read_only=setting.is_read_only,
        is_default=setting.source == FROM_DEFAULT,
        config_source=setting.source,
        synonyms=[DescribeConfigsSynonym(setting.name, setting.value, setting.source)] * with_synonyms,
        config_type=_type_of(setting),
        documentation=None,
    )


def _type_of(setting: Setting) -> int:
    if setting.name.endswith("cleanup.policy"):
        return _LIST
    if setting.value in ("true", "false"):
        return _BOOLEAN
    return _LONG if setting.value.lstrip("-").isdigit() else _STRING
