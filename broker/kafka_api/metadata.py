"""Metadata: the brokers that Kafka clients can use, and who leads what."""

from __future__ import annotations

from skidway.broker.config import Address, parse_address
from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session, attempt_each
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.image import BrokerState, Image, Partition
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.wire.errors import Code, Fault


def kafka_addresses(image: Image) -> dict[int, Address]:
    """Of the brokers that are up and have the port, by node id."""
    return {
        node: parse_address(broker.kafka_address)
        for node, broker in sorted(image.brokers.items())
        if broker.kafka_address and broker.state is not BrokerState.FENCED
    }


async def metadata(session: Session, request: Request) -> Struct:
    node, body, deadline = session.node, request.body, session.deadline()
    try:
        await node.admin.joined(deadline)
    except Fault as fault:
        raise Hangup(f"it must ask another broker, as {fault}") from None
    everything = body.topics is None or (request.version == 0 and not body.topics)
    names = [] if everything else list(dict.fromkeys(topic.name for topic in body.topics))

    def is_shown(name: str) -> bool:
        return name in node.image.topics and session.may(Action.DESCRIBE, Resource.TOPIC, name)

    async def find(name: str) -> None:
        session.require(Action.DESCRIBE, Resource.TOPIC, name)
        create = body.allow_auto_topic_creation and node.config.auto_create_topics
        if create:
            session.require(Action.ADMIN, Resource.TOPIC, name)
        await node.admin.find_topic(name, deadline, auto_create=create)

    absent = [name for name in names if not is_shown(name)]
    found = await attempt_each(absent, find)
    errors = {name: _topic_error(fault) for name, fault in zip(absent, found, strict=True) if isinstance(fault, Fault)}

    image = node.image
    addresses = kafka_addresses(image)
    if not addresses:
        raise Hangup("it must ask again, as no broker is live yet")
    session.advertised.given_to(session.host)
    if any(p.leader == node.node_id for name in names if is_shown(name) for p in image.topics[name].partitions):
        session.advertised.expect(session.host, node.env.now())
    topics = []
    for name in sorted(filter(is_shown, image.topics)) if everything else names:
        topic = image.topics[name] if is_shown(name) else None
        partitions = () if topic is None else topic.partitions
        topics.append(
            Struct(
                error_code=errors.get(name, Error.UNKNOWN_TOPIC_OR_PARTITION) if topic is None else Error.NONE,
                name=name,
                is_internal=topic is not None and is_internal(name),
                partitions=[_partition(p, addresses, request.version) for p in partitions],
                authorized_operations=None,
            )
        )
    return Struct(
        brokers=[
            Struct(node_id=n, host=host, port=port, rack=image.brokers[n].rack or None)
            for n, (host, port) in addresses.items()
        ],
        cluster_id=image.cluster_id,
        # Clients send admin requests to this one. Any broker serves them, and the client has just reached us.
        controller_id=node.node_id if node.node_id in addresses else next(iter(addresses)),
        topics=topics,
    )


def _topic_error(fault: Fault) -> Error:
    return Error.LEADER_NOT_AVAILABLE if fault.code in (Code.TIMED_OUT, Code.UNAVAILABLE) else error_of(fault)


def _partition(partition: Partition, addresses: dict[int, Address], version: int) -> Struct:
    if partition.leader in addresses:
        error = Error.NONE
    elif partition.leader is None or version < 6:
        error = Error.LEADER_NOT_AVAILABLE
    else:
        error = Error.LISTENER_NOT_FOUND
    return Struct(
        error_code=error,
        partition_index=partition.index,
        leader_id=-1 if error else partition.leader,
        leader_epoch=partition.leader_epoch,
        replica_nodes=partition.replicas,
        isr_nodes=partition.isr,
        offline_replicas=[node for node in partition.replicas if node not in addresses],
    )
