"""Creating, altering and deleting topics. Each returns the new image, or raises a `Fault` and changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skidway.coordinator.controller.assignments import for_new_partitions
from skidway.coordinator.controller.elections import with_isr
from skidway.coordinator.controller.placement import place, usable_brokers
from skidway.coordinator.controller.plans import resize
from skidway.coordinator.metadata.image import Image, Partition, Topic
from skidway.coordinator.metadata.topic_config import check_settings
from skidway.coordinator.metadata.topic_settings import check_setting_name
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_PARTITIONS = 20_000
"""In the whole cluster. It keeps the largest change, which touches them all, within one Raft entry."""
DELETED_NAMES_KEPT = 1024
"""Beyond this, one epoch that is high enough for them all stands for every name."""


def default_replicas(image: Image) -> int:
    return min(3, usable_brokers(image))


def create_topic(image: Image, request: pb.CreateTopic, topic_id: str) -> Image:
    if request.name in image.topics:
        raise Fault(
            Code.TOPIC_EXISTS, f"topic {request.name!r} already exists: choose another name, or delete it first"
        )
    replicas = request.replicas if request.HasField("replicas") else default_replicas(image)
    _check_replicas(image, request.name, replicas)
    if request.partitions < 1:
        raise Fault(
            Code.INVALID_PARTITIONS,
            f"topic {request.name!r} cannot have {request.partitions} partitions: use 1 or more",
        )
    topic = Topic(request.name, topic_id, check_settings(request.settings, replicas), ())
    return image.with_topic(_grow(image, topic, request.partitions, replicas, request.assignments))


def alter_topic(image: Image, request: pb.AlterTopic) -> Image:
    topic = image.topic(request.name)
    for name in request.reset:
        check_setting_name(name)
    kept = {name: value for name, value in topic.overrides.items() if name not in request.reset}
    replicas = request.replicas if request.HasField("replicas") else topic.replica_count
    if request.HasField("replicas") or request.HasField("partitions"):
        _check_replicas(image, topic.name, replicas)
    topic = replace(topic, overrides=check_settings({**kept, **request.settings}, replicas))
    if request.HasField("partitions"):
        if request.partitions < len(topic.partitions):
            raise Fault(
                Code.INVALID_PARTITIONS,
                f"topic {topic.name!r} has {len(topic.partitions)} partitions and cannot shrink to "
                f"{request.partitions}: partitions can only be added",
            )
        topic = _grow(image, topic, request.partitions, replicas, request.assignments)
    elif request.assignments:
        topic = _grow(image, topic, len(topic.partitions) + len(request.assignments), replicas, request.assignments)
    # With a lower min.insync.replicas the high watermark may move again, and leave the eligible replicas behind.
    image = image.with_topic(topic).map_partitions(
        lambda other, p: with_isr(p, p.isr, topic.min_isr(p)) if other is topic else p
    )
    return resize(image, image.topic(topic.name), replicas) if request.HasField("replicas") else image


def delete_topic(image: Image, request: pb.DeleteTopic) -> Image:
    topic = image.topic(request.name)
    if request.topic_id not in ("", topic.id):
        raise Fault(Code.UNKNOWN_TOPIC, f"topic {topic.name!r} was deleted, and the one of that name is a new one")
    image = replace(image, topics={name: other for name, other in image.topics.items() if other is not topic})
    if image.feature_level < 2:
        return image
    next_epoch = 1 + max(image.first_leader_epoch(topic.name), *(p.leader_epoch for p in topic.partitions))
    if len(image.first_leader_epochs) < DELETED_NAMES_KEPT:
        return image.with_first_leader_epochs({topic.name: next_epoch})
    return image.with_first_leader_epochs({"": max(next_epoch, *image.first_leader_epochs.values())})


def _check_replicas(image: Image, name: str, replicas: int) -> None:
    brokers = usable_brokers(image)
    if not 1 <= replicas <= brokers:
        raise Fault(
            Code.INVALID_REPLICAS,
            f"topic {name!r} cannot have {replicas} replicas: the cluster has {brokers} broker(s) to hold them, "
            f"so ask for {'1' if brokers == 1 else f'1 to {brokers}'}, or add brokers",
        )


def _grow(image: Image, topic: Topic, partitions: int, replicas: int, assignments: Sequence[pb.Assignment]) -> Topic:
    if topic.is_mirrored and partitions > len(topic.partitions):
        raise Fault(Code.TOPIC_MIRRORED, f"topic {topic.name!r} is mirrored: add partitions at its source instead")
    added = partitions - len(topic.partitions)
    present = sum(len(other.partitions) for other in image.topics.values())
    if present + added > MAX_PARTITIONS:
        raise Fault(
            Code.INVALID_PARTITIONS,
            f"{added} more partitions would take the cluster, which has {present}, past its limit of "
            f"{MAX_PARTITIONS}: ask for fewer, or delete a topic",
        )
    if assignments:
        rows = for_new_partitions(image, topic, assignments, added, replicas)
    else:
        rows = place(image, topic.partitions, added, replicas)
    new = [
        Partition(index, nodes, isr=nodes, leader=None, leader_epoch=image.first_leader_epoch(topic.name))
        for index, nodes in enumerate(rows, start=len(topic.partitions))
    ]
    grown = replace(topic, partitions=(*topic.partitions, *new))
    # An empty log is complete on every replica, so one that is down stays eligible if the others are too few.
    started = [with_isr(p, image.live_epochs, grown.min_isr(p)) for p in new]
    return replace(topic, partitions=(*topic.partitions, *(replace(p, leader=(*p.isr, None)[0]) for p in started)))
