"""Every version that is advertised does its job. Clients pick from the middle of a range."""

import pytest

from skidway.wire.records import decode_records
from tests.integration.kafka.clients import NOW_MS
from tests.integration.kafka.consumer_member import ConsumerMember, describe
from tests.integration.kafka.member import Member, await_coordinator, fetch_commits
from tests.integration.kafka.share_member import ACCEPT, ShareMember
from tests.integration.kafka.transactor import Transactor
from tests.integration.kafka.wire import BY_NAME, Wire, batch


class Recorder(Wire):
    def __init__(self, address):
        super().__init__(address)
        self.used = set()

    def send(self, api, version, **fields):
        self.used.add((BY_NAME[api].key, version))
        return super().send(api, version, **fields)


@pytest.mark.slow
def test_every_advertised_version_is_served(broker, name):
    with Recorder(broker.kafka_address) as wire:
        ranges = {api.api_key: (api.min_version, api.max_version) for api in wire.call("ApiVersions", 0).api_keys}
        for step in range(max(newest for _, newest in ranges.values()) + 1):

            def version(api, step=step):
                oldest, newest = ranges[BY_NAME[api].key]
                return min(max(step, oldest), newest)

            assert len(wire.call("ApiVersions", version("ApiVersions")).api_keys) == len(ranges)
            topic = f"{name}-{step}"
            assert wire.create(topic, version=version("CreateTopics")).error_code == 0
            use_records(wire, topic, version)
            use_group(wire, topic, version)
            use_consumer_group(wire, topic, version)
            use_transactions(wire, f"{topic}-transactions", version)
            use_share_group(wire, topic, version)
            use_placement(wire, topic, version)
            use_access(wire, version)
            use_admin(wire, topic, version)
    assert wire.used == {(key, v) for key, (oldest, newest) in ranges.items() for v in range(oldest, newest + 1)}


def use_transactions(wire, name, version):
    assert wire.create(name).error_code == 0
    await_coordinator(wire, name)
    producer = Transactor(wire, name, lambda api: max(version(api), 3) if api == "Produce" else version(api))
    assert [producer.init(), *producer.add(name), producer.write(name, b"v"), producer.add_group(name)] == [0] * 4
    assert [producer.commit_offset(name, name, 1), producer.end(True)] == [0, 0]
    assert (wire.fetch(name, 0, isolation_level=1).last_stable_offset, fetch_commits(wire, name)[1][0][2]) == (2, 1)
    reply = wire.call("DescribeTransactions", version("DescribeTransactions"), transactional_ids=[name])
    assert reply.transaction_states[0].transaction_state == "CompleteCommit"
    reply = wire.call("ListTransactions", version("ListTransactions"), producer_id_filters=[producer.id])
    assert [found.transactional_id for found in reply.transaction_states] == [name]
    reply = wire.call(
        "DescribeProducers", version("DescribeProducers"), topics=[{"name": name, "partition_indexes": [0]}]
    )
    assert [found.producer_id for found in reply.topics[0].partitions[0].active_producers] == [producer.id]


def use_records(wire, topic, version):
    assert [partition.leader_id for partition in wire.topic(topic, version("Metadata")).partitions] == [1]
    producer = wire.call("InitProducerId", version("InitProducerId"), transactional_id=None).producer_id
    records = batch(b"a", b"b", timestamp=NOW_MS, producer_id=producer, producer_epoch=0, base_sequence=0)
    written = wire.produce(topic, records, version=version("Produce"))
    assert (written.error_code, written.base_offset) == ((0, 0) if version("Produce") >= 3 else (35, -1))
    wire.produce(topic, records)
    fetched = wire.fetch(topic, 0, version=version("Fetch"))
    assert (fetched.high_watermark, [record.value for record in decode_records(fetched.records)]) == (2, [b"a", b"b"])
    found = wire.list_offset(topic, NOW_MS + 1, version=version("ListOffsets"))
    assert [found.offset] == [1] if version("ListOffsets") else found.old_style_offsets == [1]
    asked = [{"topic": topic, "partitions": [{"leader_epoch": 0}]}]
    reply = wire.call("OffsetForLeaderEpoch", version("OffsetForLeaderEpoch"), topics=asked)
    assert reply.topics[0].partitions[0].end_offset == 2
    reply = wire.call(
        "DeleteRecords", version("DeleteRecords"), topics=[{"name": topic, "partitions": [{"offset": 1}]}]
    )
    assert reply.topics[0].partitions[0].low_watermark == 1


def use_group(wire, name, version):
    await_coordinator(wire, name)
    found = wire.call("FindCoordinator", version("FindCoordinator"), key=name, coordinator_keys=[name])
    assert (found.coordinators or [found])[0].node_id == 1
    member = Member(wire, name, name)
    if version("JoinGroup") >= 4:
        assert member.join(version("JoinGroup")).error_code == 79
    assert [other.member_id for other in member.join(version("JoinGroup")).members] == [member.id]
    assert member.sync({member.id: b"mine"}, version("SyncGroup")) == (0, b"mine")
    assert member.heartbeat(version("Heartbeat")) == 0
    assert member.commit(2, metadata="m", version=max(version("OffsetCommit"), 1)) == 0
    epoch = 0 if version("OffsetCommit") >= 6 else -1
    assert fetch_commits(wire, name, name, version=version("OffsetFetch")) == (0, [(name, 0, 2, epoch, "m", 0)])
    assert name in [group.group_id for group in wire.call("ListGroups", version("ListGroups")).groups]
    described = wire.call("DescribeGroups", version("DescribeGroups"), groups=[name]).groups[0]
    assert (described.group_state, described.members[0].member_assignment) == ("Stable", b"mine")
    assert member.leave(version("LeaveGroup"))[0] == 0
    assert Member(wire, name, name).commit(1, version=version("OffsetCommit")) == 0  # Version 0 names no member.
    asked = [{"name": name, "partitions": [{"partition_index": 1}]}]
    assert wire.call("OffsetDelete", 0, group_id=name, topics=asked).topics[0].partitions[0].error_code == 3
    assert wire.call("DeleteGroups", version("DeleteGroups"), groups_names=[name]).results[0].error_code == 0


def use_consumer_group(wire, name, version):
    member = ConsumerMember(wire, name, name, "m")
    assert (member.join(version("ConsumerGroupHeartbeat")), member.count) == (0, 1)
    assert [other.member_id for other in describe(wire, name, version("ConsumerGroupDescribe")).members] == ["m"]
    assert member.beat(version("ConsumerGroupHeartbeat"), member_epoch=-1) == 0


def use_share_group(wire, topic, version):
    member = ShareMember(wire, topic, version)
    assert member.heartbeat(subscribed_topic_names=[topic]).assignment.topic_partitions[0].partitions == [0]
    offset = wire.produce(topic, batch(b"shared")).base_offset
    assert member.acquired(member.fetch()) == [(offset, offset, 1)]
    assert member.acknowledge({offset: ACCEPT}) == 0


def use_placement(wire, topic, version):
    def call(api, **fields):
        return wire.call(api, version(api), **fields)

    assert [broker.broker_id for broker in call("DescribeCluster").brokers] == [1]
    assert call("DescribeTopicPartitions", topics=[{"name": topic}]).topics[0].partitions[0].isr_nodes == [1]
    (directory,) = call("DescribeLogDirs", topics=[{"topic": topic, "partitions": [0]}]).results
    assert directory.topics[0].partitions[0].partition_size > 0
    stay = [{"path": directory.log_dir, "topics": [{"name": topic, "partitions": [0]}]}]
    assert call("AlterReplicaLogDirs", dirs=stay).results[0].partitions[0].error_code == 0
    reply = call("AlterPartitionReassignments", topics=[{"name": topic, "partitions": [{"replicas": [1]}]}])
    assert (reply.responses[0].partitions[0].error_code, call("ListPartitionReassignments").topics) == (0, [])
    reply = call("ElectLeaders", topic_partitions=[{"topic": topic, "partitions": [0]}])
    assert reply.replica_election_results[0].partition_result[0].error_code == 84
    assert call("DescribeClientQuotas").entries == []
    listed = [resource.resource_name for resource in call("ListConfigResources").config_resources]
    assert topic in listed if version("ListConfigResources") else not listed


def use_access(wire, version):
    """This broker has no --auth. tests/integration/security has these calls on one that does."""
    replies = [
        wire.call("DescribeAcls", version("DescribeAcls")),
        wire.call("CreateAcls", version("CreateAcls"), creations=[{}]).results[0],
        wire.call("DeleteAcls", version("DeleteAcls"), filters=[{}]).filter_results[0],
    ]
    assert [reply.error_code for reply in replies] == [54] * 3
    assert wire.call("DescribeUserScramCredentials", 0).results == []
    (refused,) = wire.call("AlterUserScramCredentials", 0, upsertions=[{"name": "ann", "mechanism": 1}]).results
    assert (refused.error_code, "only over TLS" in refused.error_message) == (93, True)


def use_admin(wire, topic, version):
    wire.call("CreatePartitions", version("CreatePartitions"), topics=[{"name": topic, "count": 2}])
    assert len(wire.topic(topic).partitions) == 2
    resource = {"resource_type": 2, "resource_name": topic}
    for api, setting in (("AlterConfigs", "retention.ms"), ("IncrementalAlterConfigs", "retention.bytes")):
        wire.call(api, version(api), resources=[resource | {"configs": [{"name": setting, "value": "123456789"}]}])
    reply = wire.call("DescribeConfigs", version("DescribeConfigs"), resources=[resource], include_synonyms=True)
    changed = [setting for setting in reply.results[0].configs if setting.value == "123456789"]
    named = [(setting.synonyms[0] if version("DescribeConfigs") else setting).name for setting in changed]
    assert (named, any(setting.is_default for setting in changed)) == (["retention.bytes", "retention.ms"], False)
    reply = wire.call("DeleteTopics", version("DeleteTopics"), topic_names=[topic], topics=[{"name": topic}])
    assert reply.responses[0].error_code == 0
    assert wire.topic(topic).error_code == 3
