"""Kafka clients while brokers fail."""

import confluent_kafka
import pytest

from skidway.client import Admin
from skidway.wire.records import decode_records
from tests.integration.kafka import native
from tests.integration.kafka.clients import NOW_MS
from tests.integration.kafka.reader import Reader, settle
from tests.integration.kafka.wire import PATIENCE, Wire, batch
from tests.waiting import wait_for, wait_until_in_sync


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_killing_a_leader_and_coordinator_loses_repeats_and_rebalances_nothing(skidway_cluster, protocol):
    cluster, failures, sent = skidway_cluster, [], 0
    producer = confluent_kafka.Producer({"bootstrap.servers": cluster.kafka_address, "enable.idempotence": True})

    def exchange(until_read):
        nonlocal sent
        for _ in range(30):
            producer.produce("t", b"%d" % sent, partition=sent % 3, on_delivery=lambda e, _: e and failures.append(e))
            sent += 1
        producer.poll(0)
        reader.poll()
        return len(reader.rows) >= until_read

    with Admin(cluster.address) as admin:
        admin.create_topic("t", partitions=3)
        with Reader(cluster.kafka_address, "t", protocol=protocol) as reader:
            settle([reader], [3])
            wait_for(lambda: exchange(300), "the first records")
            committed = {p.partition: p.offset for p in reader.consumer.commit(asynchronous=False) if p.offset >= 0}
            before = admin.describe_group("t")
            assert before.coordinator in [partition.leader for partition in admin.describe_topic("t").partitions]
            cluster.nodes[before.coordinator].kill()
            goal = sent + 300
            wait_for(lambda: exchange(goal), "records that were sent after the kill")
            assert native.commits(admin, "t") == committed
            assert (producer.flush(PATIENCE), failures) == (0, [])
            wait_for(lambda: reader.poll() or len(reader.rows) >= sent, "the last records")
            reader.consumer.commit(asynchronous=False)

            assert admin.describe_group("t").members == before.members
            assert native.commits(admin, "t") == dict.fromkeys(range(3), sent // 3)
            assert reader.revoked == []
            by_partition = sorted(reader.rows, key=lambda row: row.partition)
            assert [int(row.value) for row in by_partition] == sorted(range(sent), key=lambda n: n % 3)


def test_pipelined_writes_epochs_and_deletions_across_a_change_of_leader(skidway_cluster):
    cluster = skidway_cluster
    with Admin(cluster.address) as admin:
        admin.create_topic("t", partitions=1)
        (partition,) = wait_until_in_sync(admin, "t")
        first, stalled = cluster.nodes[partition.leader], cluster.nodes[partition.replicas[-1]]
        with Wire(first.kafka_address) as wire:
            assert wire.produce("t", batch(b"a", timestamp=NOW_MS)).error_code == 0
            stalled.pause()
            replies = [wire.send_produce("t", batch(b"b", timestamp=NOW_MS), acks=acks) for acks in (-1, -1, 1)]
            latest = wire.send("ApiVersions", 0)
            wait_for(lambda: len(native.stored_batches(first, "t")) == 4, "all to be appended before any reply")
            stalled.resume()
            assert [reply().base_offset for reply in replies] == [1, 2, 3]
            assert latest().error_code == 0
            wait_until_in_sync(admin, "t")
            deletion = [{"name": "t", "partitions": [{"partition_index": 0, "offset": 2}]}]
            assert wire.call("DeleteRecords", 1, topics=deletion).topics[0].partitions[0].low_watermark == 2
            # A deletion does not wait for the followers. They have the new start once they have a later record.
            assert wire.produce("t", batch(b"b", timestamp=NOW_MS)).base_offset == 4
        first.kill()

        leader = wait_for(lambda: {admin.describe_topic("t").partitions[0].leader} - {None, first.node_id}, "a leader")
        with Wire(cluster.nodes[leader.pop()].kafka_address) as wire:
            wait_for(lambda: wire.list_offset("t", -1).error_code == 0, "the new leader to know its end")
            assert wire.produce("t", batch(b"c", timestamp=NOW_MS + 5)).base_offset == 5
            shown = wire.topic("t").partitions[0]
            assert shown.leader_epoch > 0
            assert shown.offline_replicas == [first.node_id]
            assert first.node_id not in [broker.node_id for broker in wire.call("Metadata", 9, topics=[]).brokers]
            assert wire.fetch("t", 2, epoch=0).error_code == 74
            fetched = wire.fetch("t", 2, epoch=shown.leader_epoch)
            assert [record.offset for record in decode_records(fetched.records)] == [2, 3, 4, 5]
            found = [wire.list_offset("t", timestamp) for timestamp in (-2, NOW_MS + 5)]
            assert [(f.offset, f.leader_epoch) for f in found] == [(2, 0), (5, shown.leader_epoch)]
            asked = [{"topic": "t", "partitions": [{"partition": 0, "leader_epoch": 0}]}]
            assert wire.call("OffsetForLeaderEpoch", 3, topics=asked).topics[0].partitions[0].end_offset == 5
