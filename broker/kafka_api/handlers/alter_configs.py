"""AlterConfigs. It replaces all of a topic's settings: what the request leaves out goes back to its default."""

from __future__ import annotations

from skidway.broker.kafka_api.configs import BROKER, alter_each
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.settings import not_null
from skidway.broker.kafka_api.throttle import RATES, alter_broker
from skidway.broker.operations import SETTINGS
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.alter_configs import (
    AlterConfigsRequest,
    AlterConfigsResource,
    AlterConfigsResourceResponse,
    AlterConfigsResponse,
)


async def handle(session: Session, request: Request[AlterConfigsRequest]) -> AlterConfigsResponse:
    deadline = session.deadline()

    async def replace(resource: AlterConfigsResource) -> None:
        settings = not_null({setting.name: setting.value for setting in resource.configs})
        if resource.resource_type == BROKER:
            await alter_broker(
                session, resource.resource_name, settings, RATES, deadline, dry_run=request.body.validate_only
            )
            return
        reset = [name for name in SETTINGS if name not in settings]
        await session.operations.topics.alter(
            session.caller, resource.resource_name, settings, reset, deadline, dry_run=request.body.validate_only
        )

    results = await alter_each(request.body.resources, replace)
    return AlterConfigsResponse(responses=[AlterConfigsResourceResponse(*result) for result in results])
