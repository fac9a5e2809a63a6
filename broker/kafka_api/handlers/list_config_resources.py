"""ListConfigResources: what has settings, which is the topics and the brokers.

Version 0 asks for subscriptions to client metrics. Skidway has none of those, and no settings for groups or loggers.
"""

from __future__ import annotations

from skidway.broker.kafka_api.addresses import kafka_address
from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.configs import BROKER, TOPIC
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.list_config_resources import (
    ConfigResource,
    ListConfigResourcesRequest,
    ListConfigResourcesResponse,
)

_LOGGER, _CLIENT_METRICS, _GROUP = 8, 16, 32
_KINDS = {TOPIC, BROKER, _LOGGER, _CLIENT_METRICS, _GROUP}


async def handle(session: Session, request: Request[ListConfigResourcesRequest]) -> ListConfigResourcesResponse:
    kinds = (set(request.body.resource_types) or _KINDS) if request.version else {_CLIENT_METRICS}
    if not kinds <= _KINDS:
        return ListConfigResourcesResponse(error_code=Error.UNSUPPORTED_VERSION)
    try:
        found = await session.operations.topics.metadata(
            session.caller, None if TOPIC in kinds else [], session.deadline()
        )
    except Fault as fault:
        return ListConfigResourcesResponse(error_code=admin_error(fault))
    resources = [ConfigResource(name, TOPIC) for name in found.topics]
    if BROKER in kinds:
        resources += [ConfigResource(str(n), BROKER) for n, broker in found.brokers.items() if kafka_address(broker)]
    return ListConfigResourcesResponse(config_resources=resources)
