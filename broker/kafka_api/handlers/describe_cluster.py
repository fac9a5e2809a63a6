"""DescribeCluster: the brokers, which every user may see."""

from __future__ import annotations

from skidway.broker.config import parse_address
from skidway.broker.kafka_api.authorized import cluster_operations
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import BrokerState
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_cluster import (
    DescribeClusterBroker,
    DescribeClusterRequest,
    DescribeClusterResponse,
)

_BROKERS, _CONTROLLERS = 1, 2


async def handle(session: Session, request: Request[DescribeClusterRequest]) -> DescribeClusterResponse:
    body, node_id = request.body, session.operations.this_broker.config.node_id
    if body.endpoint_type != _BROKERS:
        return DescribeClusterResponse(
            error_code=Error.MISMATCHED_ENDPOINT_TYPE
            if body.endpoint_type == _CONTROLLERS
            else Error.UNSUPPORTED_ENDPOINT_TYPE,
            error_message="only Skidway's brokers speak Kafka's protocol: use bootstrap.servers",
        )
    try:
        found = await session.operations.topics.metadata(session.caller, [], session.deadline())
    except Fault as fault:
        raise Hangup(f"it must ask another broker, as {fault}") from None
    brokers = [
        DescribeClusterBroker(n, *parse_address(b.kafka_address), b.rack or None, b.state is BrokerState.FENCED)
        for n, b in sorted(found.brokers.items())
        if b.kafka_address
    ]
    live = [broker.broker_id for broker in brokers if not broker.is_fenced]
    response = DescribeClusterResponse(
        cluster_id=found.cluster_id,
        controller_id=node_id if node_id in live else next(iter(live), -1),  # As in Metadata.
        brokers=[broker for broker in brokers if body.include_fenced_brokers or not broker.is_fenced],
    )
    if body.include_cluster_authorized_operations:
        response.cluster_authorized_operations = cluster_operations(session)
    return response
