"""The refusal of the newer group protocol. It is advertised because librdkafka waits in silence if it is missing."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.consumer_group_heartbeat import (
    ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse,
)

_ONLY_CLASSIC = "Skidway does not support group.protocol=consumer: set group.protocol=classic"


async def handle(session: Session, request: Request[ConsumerGroupHeartbeatRequest]) -> ConsumerGroupHeartbeatResponse:
    session.log_refusal("refused a Kafka group member", _ONLY_CLASSIC)
    return ConsumerGroupHeartbeatResponse(error_code=Error.UNSUPPORTED_VERSION, error_message=_ONLY_CLASSIC)
