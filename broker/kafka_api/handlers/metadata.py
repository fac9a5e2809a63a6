"""Metadata: the brokers that Kafka clients can use, and who leads what."""

from __future__ import annotations

from collections.abc import Mapping

from skidway.broker.config import Address
from skidway.broker.kafka_api.addresses import kafka_address
from skidway.broker.kafka_api.authorized import cluster_operations, topic_operations
from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Denied, Pacer, Partition, Topic, is_internal, paced
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.metadata import (
    MetadataRequest,
    MetadataResponse,
    MetadataResponseBroker,
    MetadataResponsePartition,
    MetadataResponseTopic,
)
from skidway.wire.kafka.schema import NO_ID

_FIRST_WITH_LISTENER_ERROR = 6
_FIRST_BY_ID = 12


async def handle(session: Session, request: Request[MetadataRequest]) -> MetadataResponse:
    body, node_id = request.body, session.operations.this_broker.config.node_id
    asked, deadline = body.topics or [], session.deadline()
    if request.version < _FIRST_BY_ID and any(topic.name is None or topic.topic_id != NO_ID for topic in asked):
        invalid = [MetadataResponseTopic(Error.INVALID_REQUEST, topic.name, topic.topic_id) for topic in asked]
        return MetadataResponse(topics=invalid)
    everything = body.topics is None or (request.version == 0 and not asked)
    ids = [topic.topic_id.hex() for topic in asked if topic.topic_id != NO_ID]
    try:
        by_id = await session.operations.lookups.find_topic_names(session.caller, ids, deadline)
        # As in Kafka, a request with any id is about its ids alone.
        names = list(by_id.values()) if ids else [topic.name or "" for topic in asked]
        found = await session.operations.topics.metadata(
            session.caller,
            None if everything else names,
            deadline,
            auto_create=body.allow_auto_topic_creation and not ids,
        )
    except Fault as fault:
        raise Hangup(f"it must ask another broker, as {fault}") from None
    addresses = {n: address for n, broker in sorted(found.brokers.items()) if (address := kafka_address(broker))}
    if not addresses:
        raise Hangup("it must ask again, as no broker is live yet")
    session.advertised.given_to(session.host)

    response = MetadataResponse(
        brokers=[
            MetadataResponseBroker(n, *address, found.brokers[n].rack or None) for n, address in addresses.items()
        ],
        cluster_id=found.cluster_id,
        # Clients send admin requests to this one. Any broker serves them, and the client has just reached us.
        controller_id=node_id if node_id in addresses else next(iter(addresses)),
    )
    if body.include_cluster_authorized_operations:
        response.cluster_authorized_operations = cluster_operations(session)
    if ids:
        wanted = [(by_id.get(topic_id, ""), topic_id) for topic_id in dict.fromkeys(ids)]
    else:
        wanted = [(name, "") for name in found.topics]
    pacer = Pacer()
    async for name, topic_id in paced(wanted, pacer):
        topic = found.topics.get(name)
        if not isinstance(topic, Topic) or topic_id not in ("", topic.id):
            response.topics.append(_missing(name, topic_id, topic if isinstance(topic, Fault) else None))
            continue
        if not everything and any(partition.leader == node_id for partition in topic.partitions):
            session.advertised.expect(session.host, session.now())
        partitions = [_partition(p, addresses, request.version) async for p in paced(topic.partitions, pacer)]
        shown = MetadataResponseTopic(Error.NONE, name, bytes.fromhex(topic.id), is_internal(name), partitions)
        if body.include_topic_authorized_operations:
            shown.topic_authorized_operations = topic_operations(session, name)
        response.topics.append(shown)
    return response


def _missing(name: str, topic_id: str, fault: Fault | None) -> MetadataResponseTopic:
    """One that was asked for by its id is not named, since the caller may not be allowed to see it."""
    if topic_id:
        error = error_of(fault) if isinstance(fault, Denied) else Error.UNKNOWN_TOPIC_ID
        return MetadataResponseTopic(error, None, bytes.fromhex(topic_id))
    is_pending = fault is not None and fault.code in (Code.TIMED_OUT, Code.UNAVAILABLE)
    return MetadataResponseTopic(Error.LEADER_NOT_AVAILABLE if is_pending else error_of(fault), name)


def _partition(partition: Partition, addresses: Mapping[int, Address], version: int) -> MetadataResponsePartition:
    leader, error = partition.leader, Error.NONE
    if leader is None or leader not in addresses:
        lacks_port = leader is not None and version >= _FIRST_WITH_LISTENER_ERROR
        leader, error = -1, Error.LISTENER_NOT_FOUND if lacks_port else Error.LEADER_NOT_AVAILABLE
    offline = [node for node in partition.replicas if node not in addresses]
    return MetadataResponsePartition(
        error, partition.index, leader, partition.leader_epoch, list(partition.replicas), list(partition.isr), offline
    )
