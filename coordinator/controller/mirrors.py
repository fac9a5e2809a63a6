"""Mirrored topics: creating one, handing it to another mirror, and promoting it.

Only a new topic can become mirrored, and promotion is never undone. So the records of a mirror all come before those of
any producer, and a broker that has seen a topic take producers' writes needs no newer metadata to refuse a mirror's.
"""

from __future__ import annotations

from dataclasses import replace

from skidway.coordinator.controller import topics
from skidway.coordinator.metadata.image import Image, Topic
from skidway.coordinator.metadata.mirror import Mirror
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code, Fault


def check_mirror(topic: Topic, topic_id: str, epoch: int) -> Mirror:
    """Raises unless the mirror that has this epoch may change the topic."""
    if topic_id != topic.id:
        raise Fault(Code.UNKNOWN_TOPIC, f"topic {topic.name!r} was deleted, and the one of that name is a new one")
    mirror = _mirror_in_force(topic)
    if epoch < mirror.epoch:
        raise Fault(Code.MIRROR_FENCED, f"another mirror has taken over topic {topic.name!r}, so this one must stop")
    if epoch > mirror.epoch:
        raise Fault(Code.UNAVAILABLE, f"this broker has yet to hear of mirror {epoch} of {topic.name!r}: try again")
    return mirror


def mirror_topic(image: Image, request: pb.MirrorTopic, new_topic_id: str) -> tuple[Image, int]:
    """The new image, and the epoch of the mirror that asked."""
    name = request.name
    mirror = Mirror(request.source, request.source_cluster_id, request.source_topic_id, epoch=1)
    if name not in image.topics and not request.epoch:
        replicas = request.replicas if request.HasField("replicas") else None
        create = pb.CreateTopic(name=name, partitions=request.partitions, replicas=replicas, settings=request.settings)
        image = topics.create_topic(image, create, new_topic_id)
    else:
        topic = image.topic(name)
        if request.epoch:
            mirror = check_mirror(topic, request.topic_id, request.epoch)
        else:
            mirror = replace(mirror, epoch=_predecessor(topic, mirror).epoch + 1)
        partitions = request.partitions if request.partitions > len(topic.partitions) else None
        alter = pb.AlterTopic(name=name, settings=request.settings, reset=request.reset, partitions=partitions)
        image = topics.alter_topic(image.with_topic(replace(topic, mirror=None)), alter)
    return image.with_topic(replace(image.topic(name), mirror=mirror)), mirror.epoch


def promote_topic(image: Image, request: pb.PromoteTopic) -> tuple[Image, int]:
    """The new image, and 1 unless the topic had been promoted before."""
    topic = image.topic(request.name)
    if topic.mirror is not None and topic.mirror.promoted:
        return image, 0
    return image.with_topic(replace(topic, mirror=replace(_mirror_in_force(topic), promoted=True))), 1


def _mirror_in_force(topic: Topic) -> Mirror:
    if topic.mirror is None:
        raise Fault(Code.NOT_MIRRORED, f"topic {topic.name!r} is not mirrored: it takes producers' writes already")
    if topic.mirror.promoted:
        raise Fault(Code.NOT_MIRRORED, f"topic {topic.name!r} has been promoted, and takes nothing more from a mirror")
    return topic.mirror


def _predecessor(topic: Topic, successor: Mirror) -> Mirror:
    name, mirror = topic.name, topic.mirror
    if mirror is None:
        reason = "is not mirrored"
    elif mirror.source_cluster_id != successor.source_cluster_id:
        reason = f"is a copy from another cluster, {mirror.source}"
    elif mirror.promoted or mirror.source_topic_id == successor.source_topic_id:
        return _mirror_in_force(topic)
    else:
        reason = f"is a copy of a topic that has since been deleted and made again at {successor.source}"
    raise Fault(Code.TOPIC_EXISTS, f"topic {name!r} exists here, and {reason}: delete it here, or leave it out")
