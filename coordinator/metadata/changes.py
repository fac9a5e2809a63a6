"""The Raft log's entries: the difference between two images, and its replay.

The controller decides and the log records only the new values. Replay therefore needs no clock, no random number and
none of the controller's logic, and a later release that decides differently still replays an old log to the same image.

A change's format is the feature level of the image that it leads to, so a release too old for that level stops at it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict

from skidway.coordinator.metadata.image import Broker, BrokerState, Image, Outcome, Partition, Topic
from skidway.coordinator.metadata.levels import LATEST_LEVEL, beyond_level
from skidway.coordinator.metadata.mirror import Mirror
from skidway.coordinator.metadata.user_records import user_from, user_record
from skidway.internal.v1 import metadata_pb2 as pb
from skidway.v1 import errors_pb2
from skidway.wire.errors import Code

OUTCOMES_KEPT = 1024


class NewerMetadata(Exception):
    """The metadata was written by a later release."""


def encode_change(old: Image, new: Image) -> bytes:
    change = change_between(old, new)
    if part := beyond_level(change):
        raise RuntimeError(f"{part} was about to enter the metadata at feature level {new.feature_level}")
    return change.SerializeToString(deterministic=True)


def change_between(old: Image, new: Image) -> pb.Change:
    change = pb.Change(
        format=new.feature_level,
        base_version=old.version,
        version=new.version,
        cluster_id=new.cluster_id,
        next_producer_id=new.next_producer_id,
        move_throttle=new.move_throttle,
        standing_throttle=new.standing_throttle,
        removed_brokers=[node for node in old.brokers if node not in new.brokers],
        brokers=[_broker_record(b) for b in new.brokers.values() if b != old.brokers.get(b.node_id)],
        deleted_topic_ids=[topic_id for topic_id in old.topics_by_id if topic_id not in new.topics_by_id],
    )
    if new.users is not old.users:
        change.deleted_users.extend(name for name in old.users if name not in new.users)
        change.users.extend(user_record(user) for name, user in new.users.items() if user != old.users.get(name))
    if new.first_leader_epochs is not old.first_leader_epochs:
        change.first_leader_epochs.update(dict(new.first_leader_epochs.items() - old.first_leader_epochs.items()))
    for topic in new.topics.values():
        before = old.topics_by_id.get(topic.id)
        if topic is not before:
            change.topics.append(_topic_record(topic, before))
    for request_id, outcome in new.outcomes.items():
        if request_id not in old.outcomes:
            code = errors_pb2.ErrorCode.ValueType(outcome.code or 0)
            change.outcomes.add(request_id=request_id, code=code, message=outcome.message, number=outcome.number)
    return change


def apply_change(image: Image, payload: bytes) -> Image:
    """The image after a change; the same image if the change was decided on another version."""
    change = pb.Change.FromString(payload)
    if change.format > LATEST_LEVEL:
        raise NewerMetadata(
            f"the metadata has format {change.format}, and this release reads {LATEST_LEVEL}: upgrade Skidway"
        )
    if change.base_version != image.version:
        return image
    deleted = set(change.deleted_topic_ids)
    topics = {name: topic for name, topic in image.topics.items() if topic.id not in deleted}
    for record in change.topics:
        topic = _topic(record, image.topics_by_id.get(record.id))
        topics[topic.name] = topic
    outcomes = image.outcomes
    if change.outcomes:
        added = [
            (o.request_id, Outcome(Code(o.code) if o.code else None, o.message, o.number)) for o in change.outcomes
        ]
        outcomes = dict([*outcomes.items(), *added][-OUTCOMES_KEPT:])
    brokers = {node: broker for node, broker in image.brokers.items() if node not in change.removed_brokers}
    brokers |= {record.node_id: _broker(record) for record in change.brokers}
    users = image.users
    if change.users or change.deleted_users:
        kept = {name: user for name, user in users.items() if name not in change.deleted_users}
        users = kept | {record.name: user_from(record) for record in change.users}
    changed = Image(
        version=change.version,
        cluster_id=change.cluster_id,
        brokers=dict(sorted(brokers.items())),
        topics=topics,
        next_producer_id=change.next_producer_id,
        outcomes=outcomes,
        move_throttle=change.move_throttle,
        standing_throttle=change.standing_throttle,
        users=users,
        feature_level=max(image.feature_level, change.format),
        first_leader_epochs=image.first_leader_epochs,
    )
    return changed.with_first_leader_epochs(change.first_leader_epochs) if change.first_leader_epochs else changed


def encode_snapshot(image: Image) -> bytes:
    return encode_change(Image(), image)


def decode_snapshot(data: bytes) -> Image:
    return apply_change(Image(), data)


class MetadataMachine:
    """The state machine that Raft replicates. It calls `publish`, on the Raft thread, with each new image."""

    def __init__(self, publish: Callable[[Image], None]) -> None:
        self._image = Image()
        self._publish = publish

    def apply(self, payload: bytes) -> None:
        self._adopt(apply_change(self._image, payload))

    def snapshot(self) -> bytes:
        return encode_snapshot(self._image)

    def restore(self, data: bytes) -> None:
        self._adopt(decode_snapshot(data))

    def _adopt(self, image: Image) -> None:
        if image is not self._image:
            self._image = image
            self._publish(image)


def _broker_record(broker: Broker) -> pb.BrokerRecord:
    return pb.BrokerRecord(
        node_id=broker.node_id,
        epoch=broker.epoch,
        incarnation=broker.incarnation,
        state=broker.state,
        address=broker.address,
        kafka_address=broker.kafka_address,
        rack=broker.rack,
        draining=broker.draining,
    )


def _broker(record: pb.BrokerRecord) -> Broker:
    return Broker(
        node_id=record.node_id,
        address=record.address,
        kafka_address=record.kafka_address,
        state=BrokerState(record.state),
        epoch=record.epoch,
        incarnation=record.incarnation,
        rack=record.rack,
        draining=record.draining,
    )


def _topic_record(topic: Topic, old: Topic | None) -> pb.TopicRecord:
    record = pb.TopicRecord(id=topic.id)
    if old is None or old.overrides != topic.overrides or old.mirror != topic.mirror:
        mirror = None if topic.mirror is None else pb.MirrorRecord(**asdict(topic.mirror))
        record = pb.TopicRecord(id=topic.id, name=topic.name, overrides=topic.overrides, mirror=mirror)
    before = old.partitions if old else ()
    for p in topic.partitions:
        if p.index >= len(before) or p is not before[p.index]:
            record.partitions.add(
                index=p.index,
                replicas=p.replicas,
                isr=p.isr,
                eligible=p.eligible,
                crashed=p.crashed,
                origin=p.origin,
                target=p.target,
                leader=p.leader,
                leader_epoch=p.leader_epoch,
                partition_epoch=p.partition_epoch,
            )
    return record


def _topic(record: pb.TopicRecord, old: Topic | None) -> Topic:
    partitions = dict(enumerate(old.partitions if old else ()))
    for p in record.partitions:
        partitions[p.index] = Partition(
            index=p.index,
            replicas=tuple(p.replicas),
            isr=tuple(p.isr),
            leader=p.leader if p.HasField("leader") else None,
            leader_epoch=p.leader_epoch,
            partition_epoch=p.partition_epoch,
            eligible=tuple(p.eligible),
            crashed=tuple(p.crashed),
            origin=tuple(p.origin),
            target=tuple(p.target),
        )
    if old is not None and not record.name:
        return Topic(old.name, old.id, old.overrides, tuple(partitions.values()), old.mirror)
    mirror = _mirror(record.mirror) if record.HasField("mirror") else None
    return Topic(record.name, record.id, dict(sorted(record.overrides.items())), tuple(partitions.values()), mirror)


def _mirror(record: pb.MirrorRecord) -> Mirror:
    return Mirror(record.source, record.source_cluster_id, record.source_topic_id, record.epoch, record.promoted)
