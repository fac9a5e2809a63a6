"""IncrementalAlterConfigs, which changes only the settings that it names."""

from __future__ import annotations

from skidway.broker.kafka_api.configs import TOPIC, alter_each
from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.throttle import alter_broker
from skidway.broker.operations import SETTINGS, check_setting_name, list_items
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.incremental_alter_configs import (
    AlterConfigsResource,
    AlterConfigsResourceResponse,
    IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse,
)

_SET, _DELETE, _APPEND, _SUBTRACT = range(4)


async def handle(session: Session, request: Request[IncrementalAlterConfigsRequest]) -> IncrementalAlterConfigsResponse:
    topics, deadline, dry_run = session.operations.topics, session.deadline(), request.body.validate_only

    async def alter(resource: AlterConfigsResource) -> None:
        is_topic = resource.resource_type == TOPIC
        present = (await topics.find(session.caller, resource.resource_name, deadline)).settings if is_topic else {}
        settings: dict[str, str] = {}
        reset = []
        for setting in resource.configs:
            name, operation = setting.name, setting.config_operation
            if operation not in (_SET, _DELETE, _APPEND, _SUBTRACT):
                raise Refusal(Error.INVALID_REQUEST, f"there is no operation {operation} on settings")
            if operation == _DELETE:
                reset.append(name)
            elif setting.value is None:
                raise Refusal(Error.INVALID_REQUEST, f"the setting {name[:100]!r} is null: give it a value")
            elif operation == _SET:
                settings[name] = setting.value
            else:
                settings[name] = _edit_list(present.get(name, ""), name, operation, setting.value)
        if is_topic:
            await topics.alter(session.caller, resource.resource_name, settings, reset, deadline, dry_run=dry_run)
        else:
            await alter_broker(session, resource.resource_name, settings, reset, deadline, dry_run=dry_run)

    results = await alter_each(request.body.resources, alter)
    return IncrementalAlterConfigsResponse(responses=[AlterConfigsResourceResponse(*result) for result in results])


def _edit_list(present: str, name: str, operation: int, value: str) -> str:
    check_setting_name(name)
    if SETTINGS[name].kind.type != "list":
        raise Fault(Code.INVALID_CONFIG, f"{name} is not a list: set it, instead of adding to it")
    items, given = dict.fromkeys(list_items(present)), dict.fromkeys(list_items(value))
    return ",".join(items | given if operation == _APPEND else [item for item in items if item not in given])
