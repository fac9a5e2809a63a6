"""A broker's life in the metadata: registered as fenced, made live, relieved before it stops, and fenced again."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from skidway.coordinator.controller import elections
from skidway.coordinator.controller.sessions import Session
from skidway.coordinator.metadata.image import Broker, BrokerState, Image


def register(image: Image, node: int, session: Session, epoch: int) -> Image:
    """Admit a new process. Whatever the one before led or kept in sync ends here, however quick the restart."""
    before = image.brokers.get(node)
    status = session.status
    if before is not None:
        image = fence(image, before)
        # A voter that never registered has never stored a record, so it cannot have lost one.
        if before.epoch and status.clean_epoch != before.epoch:
            image = image.map_partitions(lambda _, p: elections.after_crash(p, node))
    return image.with_broker(
        Broker(
            node_id=node,
            address=status.address,
            kafka_address=status.kafka_address,
            epoch=epoch,
            incarnation=session.incarnation,
            rack=status.rack,
            draining=before is not None and before.draining,
        )
    )


def fence(image: Image, broker: Broker) -> Image:
    image = image.with_broker(replace(broker, state=BrokerState.FENCED))
    return image.map_partitions(lambda topic, p: elections.without(p, broker.node_id, topic.min_isr(p)))


def unfence(image: Image, broker: Broker) -> Image:
    return image.with_broker(replace(broker, state=BrokerState.LIVE))


def relieve(image: Image, broker: Broker) -> Image:
    return _hand_over(image.with_broker(replace(broker, state=BrokerState.STOPPING)), broker.node_id)


def hand_over_the_rest(image: Image) -> Image:
    """A broker that has stepped aside keeps what nobody else can lead, but only until another replica is in sync."""
    for node, broker in image.brokers.items():
        if broker.state is BrokerState.STOPPING:
            image = _hand_over(image, node)
    return image


def _hand_over(image: Image, node: int) -> Image:
    live = image.live_epochs
    return image.map_partitions(lambda topic, p: elections.hand_over(p, node, live, topic.min_isr(p)))


def remove_drained(image: Image, gone: Collection[int]) -> Image:
    """Forget those of the brokers in `gone` that were drained and are empty."""
    drained = {node for node in gone if image.brokers[node].draining}
    if drained:
        drained -= {node for _, partition in image.partitions() for node in partition.replicas}
    if not drained:
        return image
    return replace(image, brokers={node: broker for node, broker in image.brokers.items() if node not in drained})
