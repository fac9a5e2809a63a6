"""How members and commits are stored in the commits topic.

Key and value each begin with a format version; the batch around them carries the checksum. The last record of a key is
the whole truth about it, so compaction changes nothing that a coordinator reads.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import NamedTuple

from google.protobuf.message import DecodeError

from skidway.coordinator.groups.classic_model import ClassicMember, Generation
from skidway.coordinator.groups.model import Commit, Holding, KafkaProfile, Member, Partition, Pending
from skidway.coordinator.state_machine import StateRecord
from skidway.internal.v1 import group_state_pb2 as pb
from skidway.wire.errors import Code, Fault

_VERSION = b"\x01"


class CommitChange(NamedTuple):
    group: str
    partition: Partition
    commit: Commit | None


class MemberChange(NamedTuple):
    group: str
    member_id: str
    member: Member | None


class ClassicChange(NamedTuple):
    group: str
    member_id: str
    stored: tuple[Generation, ClassicMember] | None


class IdleChange(NamedTuple):
    group: str
    idle_ms: int | None


class PendingChange(NamedTuple):
    group: str
    producer_id: int
    pending: Pending | None


PROBE = StateRecord(_VERSION + pb.GroupKey(probe=True).SerializeToString(), _VERSION)


def commit_record(group: str, partition: Partition, commit: Commit | None) -> StateRecord:
    key = _VERSION + pb.GroupKey(group=group, commit=_stored_partition(partition)).SerializeToString()
    return StateRecord(key, None if commit is None else _VERSION + _stored_commit(commit).SerializeToString())


def pending_record(group: str, producer_id: int, pending: Pending | None) -> StateRecord:
    key = _VERSION + pb.GroupKey(group=group, producer=producer_id).SerializeToString()
    if pending is None:
        return StateRecord(key, None)
    value = pb.StoredPending(
        epoch=pending.epoch, number=pending.number, ended=pending.ended, opened_ms=pending.opened_ms
    )
    for partition, (commit, order) in pending.commits.items():
        value.commits.add(partition=_stored_partition(partition), commit=_stored_commit(commit), order=order)
    return StateRecord(key, _VERSION + value.SerializeToString())


def _stored_partition(partition: Partition) -> pb.StoredPartition:
    return pb.StoredPartition(topic_id=partition.topic_id, partition=partition.number)


def _stored_commit(commit: Commit) -> pb.StoredCommit:
    return pb.StoredCommit(
        offset=commit.offset,
        leader_epoch=commit.leader_epoch,
        metadata=commit.metadata,
        committed_ms=commit.committed_ms,
    )


def member_record(group: str, member_id: str, member: Member | None) -> StateRecord:
    key = _VERSION + pb.GroupKey(group=group, member=member_id).SerializeToString()
    if member is None:
        return StateRecord(key, None)
    value = pb.StoredMember(
        joined_epoch=member.joined_epoch,
        epoch=member.epoch,
        topics=member.topics,
        instance_id=member.instance_id,
        client_name=member.client_name,
        session_timeout_ms=member.session_timeout_ms,
        processing_timeout_ms=member.processing_timeout_ms,
        away=member.away,
        kafka=None if member.kafka is None else pb.StoredKafkaProfile(**asdict(member.kafka)),
    )
    for partition, holding in sorted(member.holdings.items()):
        if not value.holdings or value.holdings[-1].topic_id != partition.topic_id:
            value.holdings.add(topic_id=partition.topic_id)
        lists = value.holdings[-1]
        lists.partitions.append(partition.number)
        lists.granted_epochs.append(holding.granted_epoch)
        lists.revoked_epochs.append(holding.revoked_epoch)
        if holding.confirmed:
            lists.confirmed.append(partition.number)
    return StateRecord(key, _VERSION + value.SerializeToString())


def classic_record(group: str, member_id: str, stored: tuple[Generation, ClassicMember] | None) -> StateRecord:
    key = _VERSION + pb.GroupKey(group=group, classic_member=member_id).SerializeToString()
    if stored is None:
        return StateRecord(key, None)
    generation, member = stored
    value = pb.StoredClassicMember(
        generation=generation.number,
        size=generation.size,
        protocol_type=generation.protocol_type,
        protocol=generation.protocol,
        leader=generation.leader,
        instance_id=member.instance_id,
        client_id=member.client_id,
        client_host=member.client_host,
        session_timeout_ms=member.session_timeout_ms,
        rebalance_timeout_ms=member.rebalance_timeout_ms,
        protocols=[pb.StoredProtocol(name=name, metadata=metadata) for name, metadata in member.protocols.items()],
        assignment=member.assignment,
    )
    return StateRecord(key, _VERSION + value.SerializeToString())


def idle_record(group: str, idle_ms: int | None) -> StateRecord:
    key = _VERSION + pb.GroupKey(group=group, idleness=True).SerializeToString()
    if idle_ms is None:
        return StateRecord(key, None)
    return StateRecord(key, _VERSION + pb.StoredIdleness(idle_ms=idle_ms).SerializeToString())


def decode(record: StateRecord) -> CommitChange | MemberChange | ClassicChange | IdleChange | PendingChange | None:
    """None for a record that holds no state. Raises rather than guess at one that this release cannot read."""
    try:
        key = pb.GroupKey.FromString(_body(record.key))
        body = None if record.value is None else _body(record.value)
        if key.HasField("commit"):
            partition = Partition(key.commit.topic_id, key.commit.partition)
            return CommitChange(
                key.group, partition, None if body is None else _commit(pb.StoredCommit.FromString(body))
            )
        if key.HasField("member"):
            return MemberChange(key.group, key.member, None if body is None else _member(key.member, body))
        if key.HasField("classic_member"):
            stored = None if body is None else _classic_member(key.classic_member, body)
            return ClassicChange(key.group, key.classic_member, stored)
        if key.HasField("idleness"):
            return IdleChange(key.group, None if body is None else pb.StoredIdleness.FromString(body).idle_ms)
        if key.HasField("producer"):
            return PendingChange(key.group, key.producer, None if body is None else _pending(body))
    except (DecodeError, ValueError) as error:
        raise Fault(Code.LOG_DAMAGED, f"a record of the commits topic cannot be decoded: {error}") from error
    return None


def _body(stored: bytes) -> bytes:
    if stored[:1] > _VERSION:
        raise Fault(
            Code.INTERNAL,
            f"the commits topic holds a record of format {stored[0]}, and this release reads only format "
            f"{_VERSION[0]}: upgrade this broker",
        )
    if stored[:1] != _VERSION:
        raise ValueError("it has no format version")
    return stored[1:]


def _commit(stored: pb.StoredCommit) -> Commit:
    return Commit(stored.offset, stored.leader_epoch, stored.metadata, stored.committed_ms)


def _pending(body: bytes) -> Pending:
    stored = pb.StoredPending.FromString(body)
    commits = {
        Partition(each.partition.topic_id, each.partition.partition): (_commit(each.commit), each.order)
        for each in stored.commits
    }
    return Pending(stored.epoch, stored.number, stored.ended, stored.opened_ms, commits)


def _classic_member(member_id: str, body: bytes) -> tuple[Generation, ClassicMember]:
    stored = pb.StoredClassicMember.FromString(body)
    generation = Generation(stored.generation, stored.size, stored.protocol_type, stored.protocol, stored.leader)
    return generation, ClassicMember(
        id=member_id,
        instance_id=stored.instance_id,
        client_id=stored.client_id,
        client_host=stored.client_host,
        session_timeout_ms=stored.session_timeout_ms,
        rebalance_timeout_ms=stored.rebalance_timeout_ms,
        protocols={protocol.name: protocol.metadata for protocol in stored.protocols},
        assignment=stored.assignment,
    )


def _profile(stored: pb.StoredKafkaProfile) -> KafkaProfile:
    return KafkaProfile(
        tuple(stored.names), stored.pattern, stored.assignor, stored.rack, stored.client_id, stored.client_host
    )


def _member(member_id: str, body: bytes) -> Member:
    stored = pb.StoredMember.FromString(body)
    confirmed = {(lists.topic_id, number) for lists in stored.holdings for number in lists.confirmed}
    return Member(
        id=member_id,
        joined_epoch=stored.joined_epoch,
        epoch=stored.epoch,
        topics=tuple(stored.topics),
        instance_id=stored.instance_id,
        client_name=stored.client_name,
        session_timeout_ms=stored.session_timeout_ms,
        processing_timeout_ms=stored.processing_timeout_ms,
        away=stored.away,
        kafka=_profile(stored.kafka) if stored.HasField("kafka") else None,
        holdings={
            Partition(lists.topic_id, number): Holding(granted, revoked, (lists.topic_id, number) in confirmed)
            for lists in stored.holdings
            for number, granted, revoked in zip(
                lists.partitions, lists.granted_epochs, lists.revoked_epochs, strict=True
            )
        },
    )
