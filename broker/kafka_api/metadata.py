"""Metadata: the brokers that Kafka clients can use, and who leads what."""

from __future__ import annotations

from skidway.broker.config import Address, parse_address
from skidway.broker.kafka_api.codec import Request, Struct
from skidway.broker.kafka_api.errors import Error, error_of
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Broker, BrokerState, Partition, is_internal
from skidway.wire.errors import Code, Fault


def kafka_address(broker: Broker) -> Address | None:
    """None unless the broker is up and has the port."""
    return (
        parse_address(broker.kafka_address) if broker.kafka_address and broker.state is not BrokerState.FENCED else None
    )


async def metadata(session: Session, request: Request) -> Struct:
    body, node_id = request.body, session.operations.this_broker.config.node_id
    everything = body.topics is None or (request.version == 0 and not body.topics)
    names = None if everything else [topic.name for topic in body.topics]
    try:
        found = await session.operations.topics.metadata(
            session.caller, names, session.deadline(), auto_create=body.allow_auto_topic_creation
        )
    except Fault as fault:
        raise Hangup(f"it must ask another broker, as {fault}") from None
    addresses = {n: address for n, broker in sorted(found.brokers.items()) if (address := kafka_address(broker))}
    if not addresses:
        raise Hangup("it must ask again, as no broker is live yet")
    session.advertised.given_to(session.host)
    topics = []
    for name, topic in found.topics.items():
        partitions = () if isinstance(topic, Fault) else topic.partitions
        if not everything and any(partition.leader == node_id for partition in partitions):
            session.advertised.expect(session.host, session.now())
        topics.append(
            Struct(
                error_code=_topic_error(topic) if isinstance(topic, Fault) else Error.NONE,
                name=name,
                is_internal=not isinstance(topic, Fault) and is_internal(name),
                partitions=[_partition(p, addresses, request.version) for p in partitions],
                authorized_operations=None,
            )
        )
    return Struct(
        brokers=[
            Struct(node_id=n, host=host, port=port, rack=found.brokers[n].rack or None)
            for n, (host, port) in addresses.items()
        ],
        cluster_id=found.cluster_id,
        # Clients send admin requests to this one. Any broker serves them, and the client has just reached us.
        controller_id=node_id if node_id in addresses else next(iter(addresses)),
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
