"""DescribeConfigs, AlterConfigs and IncrementalAlterConfigs. Topics can be altered; brokers only described."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, Refusal, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.settings import FIXED, adjustable, broker_settings
from skidway.broker.kafka_api.topics import admin_error, change_each
from skidway.broker.operations import SETTINGS, check_setting_name
from skidway.wire.errors import Code, Fault

_TOPIC, _BROKER = 2, 4
_SET, _DELETE, _APPEND, _SUBTRACT = range(4)
_FROM_TOPIC, _FROM_DEFAULT = 1, 5
_BOOLEAN, _STRING, _LONG, _LIST = 1, 2, 5, 7


async def describe_configs(session: Session, request: Request) -> Struct:
    deadline = session.deadline()
    results = []
    for (kind, name), resource in {_identity(resource): resource for resource in request.body.resources}.items():
        result = Struct(error_code=Error.NONE, error_message=None, resource_type=kind, resource_name=name, configs=[])
        results.append(result)
        try:
            values, overridden = await _settings_of(session, kind, name, deadline)
        except Fault as fault:
            result.error_code, result.error_message = admin_error(fault), message_of(fault)
            continue
        for setting, value in sorted(values.items()):
            if resource.configuration_keys and setting not in resource.configuration_keys:
                continue
            source = _FROM_TOPIC if setting in overridden else _FROM_DEFAULT
            result.configs.append(
                Struct(
                    name=setting,
                    value=value,
                    read_only=kind == _BROKER or setting in FIXED,
                    config_source=source,
                    is_default=setting not in overridden,
                    is_sensitive=False,
                    synonyms=[Struct(name=setting, value=value, source=source)] * request.body.include_synonyms,
                    config_type=_type_of(setting, value),
                    documentation=None,
                )
            )
    return Struct(results=results)


async def _settings_of(
    session: Session, kind: int, name: str, deadline: float
) -> tuple[Mapping[str, str], Collection[str]]:
    operations, config = session.operations, session.operations.this_broker.config
    if kind == _TOPIC:
        topic = await operations.topics.find(session.caller, name, deadline)
        return {**topic.config.as_text(), **FIXED}, topic.overrides
    if kind == _BROKER and name in ("", str(config.node_id)):
        defaults = await operations.cluster.topic_defaults(session.caller, deadline)
        return broker_settings(config, defaults) if name else {}, ()
    raise Refusal(Error.INVALID_REQUEST, f"broker {config.node_id} describes the settings of topics and of itself only")


def _type_of(setting: str, value: str) -> int:
    if setting.endswith("cleanup.policy"):
        return _LIST
    if value in ("true", "false"):
        return _BOOLEAN
    return _LONG if value.lstrip("-").isdigit() else _STRING


async def alter_configs(session: Session, request: Request) -> Struct:
    """Replaces all of a topic's settings: what the request leaves out goes back to its default."""
    deadline = session.deadline()

    async def replace(resource: Any) -> None:
        settings = adjustable({setting.name: setting.value for setting in resource.configs})
        reset = [name for name in SETTINGS if name not in settings]
        await session.operations.topics.alter(
            session.caller, resource.resource_name, settings, reset, deadline, dry_run=request.body.validate_only
        )

    return await _alter_each(request, replace)


async def incremental_alter_configs(session: Session, request: Request) -> Struct:
    topics, deadline = session.operations.topics, session.deadline()

    async def alter(resource: Any) -> None:
        topic = await topics.find(session.caller, resource.resource_name, deadline)
        settings: dict[str, str | None] = {}
        reset = []
        for setting in resource.configs:
            if setting.config_operation not in (_SET, _DELETE, _APPEND, _SUBTRACT):
                raise Refusal(Error.INVALID_REQUEST, f"there is no operation {setting.config_operation} on settings")
            if setting.config_operation == _DELETE:
                reset += [] if setting.name in FIXED else [setting.name]
            elif setting.value is None:
                raise Refusal(Error.INVALID_REQUEST, f"the setting {setting.name[:100]!r} is null: give it a value")
            elif setting.config_operation == _SET:
                settings[setting.name] = setting.value
            else:
                settings[setting.name] = _edit_policy(topic.config.cleanup_policy, setting)
        await topics.alter(
            session.caller, topic.name, adjustable(settings), reset, deadline, dry_run=request.body.validate_only
        )

    return await _alter_each(request, alter)


def _edit_policy(policy: str, setting: Any) -> str:
    if setting.name != "cleanup.policy":
        check_setting_name(setting.name)
        raise Fault(Code.INVALID_CONFIG, f"{setting.name} is not a list: set it, instead of adding to it")
    present, given = set(policy.split(",")), {part.strip() for part in setting.value.split(",")}
    return ",".join(sorted(present | given if setting.config_operation == _APPEND else present - given))


async def _alter_each(request: Request, alter: Callable[[Any], Awaitable[None]]) -> Struct:
    async def check_and_alter(resource: Any) -> None:
        if resource.resource_type != _TOPIC:
            raise Refusal(Error.INVALID_REQUEST, "only topics can be altered: a broker takes its settings at its start")
        if len({setting.name for setting in resource.configs}) < len(resource.configs):
            raise Refusal(Error.INVALID_REQUEST, "the request names a setting twice: name each once")
        await alter(resource)

    results = await change_each(request.body.resources, _identity, check_and_alter)
    return Struct(
        responses=[
            Struct(resource_type=resource.resource_type, resource_name=resource.resource_name, **vars(outcome))
            for resource, outcome in results
        ]
    )


def _identity(resource: Any) -> tuple[int, str]:
    return resource.resource_type, resource.resource_name
