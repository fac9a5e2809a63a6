"""DescribeClientQuotas. There are none, but Kafka's tool asks before it describes a user's credentials."""

from __future__ import annotations

from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.errors import message_of
from skidway.broker.kafka_api.session import Session
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_client_quotas import DescribeClientQuotasRequest, DescribeClientQuotasResponse


async def handle(session: Session, request: Request[DescribeClientQuotasRequest]) -> DescribeClientQuotasResponse:
    try:
        await session.operations.cluster.topic_defaults(session.caller, session.deadline())
    except Fault as fault:  # Whoever may not see the cluster's settings may not see its quotas.
        return DescribeClientQuotasResponse(0, admin_error(fault), message_of(fault), None)
    return DescribeClientQuotasResponse(error_message=None)
