"""DescribeProducers. In the place of a coordinator's epoch is the number of the producer's last transaction."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import error_of, message_of
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Pacer, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_producers import (
    DescribeProducersRequest,
    DescribeProducersResponse,
    PartitionResponse,
    ProducerState,
    TopicResponse,
)

_MAX_PRODUCERS = 100_000


async def handle(session: Session, request: Request[DescribeProducersRequest]) -> DescribeProducersResponse:
    response, pacer, room = DescribeProducersResponse(), Pacer(), _MAX_PRODUCERS
    async for topic in paced(request.body.topics, pacer):
        response.topics.append(TopicResponse(topic.name))
        async for index in paced(topic.partition_indexes, pacer):
            try:
                if room <= 0:
                    raise Fault(Code.LIMIT_EXCEEDED, f"the reply has {_MAX_PRODUCERS:,} producers: ask about less")
                found = await session.operations.kafka_transactions.producers(session.caller, topic.name, index)
            except Fault as fault:
                result = PartitionResponse(index, error_of(fault), message_of(fault))
            else:
                room -= len(found)
                result = PartitionResponse(
                    index, active_producers=[ProducerState(*p) async for p in paced(found, pacer)]
                )
            response.topics[-1].partitions.append(result)
    return response
