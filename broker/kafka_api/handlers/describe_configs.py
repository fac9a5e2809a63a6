"""DescribeConfigs, of topics and of the broker that is asked."""

from __future__ import annotations

from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.configs import (
    BROKER,
    FROM_BROKER,
    FROM_CLUSTER,
    FROM_DEFAULT,
    FROM_START,
    TOPIC,
    Setting,
    topic_settings,
)
from skidway.broker.kafka_api.errors import Error, Refusal, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.settings import broker_settings
from skidway.broker.kafka_api.throttle import RATES
from skidway.broker.operations import SETTINGS, paced
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_configs import (
    DescribeConfigsRequest,
    DescribeConfigsResourceResult,
    DescribeConfigsResponse,
    DescribeConfigsResult,
    DescribeConfigsSynonym,
)

_TYPES = {"boolean": 1, "string": 2, "int": 3, "long": 5, "double": 6, "list": 7}
_WITHOUT_EFFECT = "This setting has no effect on Skidway."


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
        result.configs = [_entry(s, kind, body) for s in settings if not keys or s.name in keys]
    return response


async def _settings_of(session: Session, kind: int, name: str, deadline: float) -> list[Setting]:
    operations, config = session.operations, session.operations.this_broker.config
    if kind == TOPIC:
        return topic_settings(await operations.topics.find(session.caller, name, deadline))
    if kind == BROKER and name in ("", str(config.node_id)):
        defaults = await operations.cluster.topic_defaults(session.caller, deadline)
        values = broker_settings(config, defaults) if name else {}
        settings = [Setting(key, value, True, FROM_DEFAULT) for key, value in values.items()]
        if name:
            settings.append(Setting("advertised.listeners", _listener(session), True, FROM_START))
        if rate := await operations.placement.standing_throttle(session.caller, deadline):
            settings += [Setting(key, str(rate), False, FROM_BROKER if name else FROM_CLUSTER) for key in RATES]
        return sorted(settings)
    raise Refusal(Error.INVALID_REQUEST, f"broker {config.node_id} describes the settings of topics and of itself only")


def _listener(session: Session) -> str:
    broker = session.operations.this_broker
    protocol = "SASL_SSL" if session.operations.logins.required else "SSL" if broker.tls else "PLAINTEXT"
    return f"{protocol}://{broker.config.kafka_advertise}"


def _entry(setting: Setting, kind: int, request: DescribeConfigsRequest) -> DescribeConfigsResourceResult:
    known = SETTINGS[setting.name] if kind == TOPIC else None
    return DescribeConfigsResourceResult(
        name=setting.name,
        value=setting.value,
        read_only=setting.is_read_only,
        is_default=setting.source == FROM_DEFAULT,
        config_source=setting.source,
        synonyms=[DescribeConfigsSynonym(setting.name, setting.value, setting.source)] * request.include_synonyms,
        config_type=_TYPES[known.kind.type if known else _type_of(setting)],
        documentation=_WITHOUT_EFFECT if known and request.include_documentation and not known.has_effect else None,
    )


def _type_of(setting: Setting) -> str:
    if setting.name.endswith(("cleanup.policy", "listeners")):
        return "list"
    if setting.value in ("true", "false"):
        return "boolean"
    return "long" if setting.value.lstrip("-").isdigit() else "string"
