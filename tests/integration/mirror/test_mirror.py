"""`skidway mirror` between real clusters. The source's Kafka port stands in for Kafka, which tests/interop has."""

import threading
from contextlib import suppress

import pytest

from skidway.broker.testing import Cluster
from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin, Consumer, DeliveryError, Producer, Security, TopicMirroredError
from skidway.client._connection import io_thread
from skidway.client._mirror.writer import Commit, MirrorWriter
from skidway.v1.broker_pb2 import MirrorSource
from skidway.wire.batch import seal_batch, stamp
from tests.integration.console.test_http import get
from tests.integration.kafka.wire import Wire, batch
from tests.integration.mirror.support import bounds, commits, read
from tests.records import encode_values
from tests.waiting import wait_for


def address(source, port):
    return source.address if port == "grpc" else f"kafka://{source.kafka_address}"


def write(cluster, topic, count, **options):
    with Producer(cluster.address) as producer:
        producer.send_many(topic, [b"%d" % n for n in range(count)], **options).result()


def delete_before(cluster, topic, offset):
    with Wire(cluster.kafka_address) as wire:
        topics = [{"name": topic, "partitions": [{"partition_index": 0, "offset": offset}]}]
        assert not wire.call("DeleteRecords", 1, topics=topics, timeout_ms=9000).topics[0].partitions[0].error_code


def await_copy(here, there, name):
    wait_for(lambda: name in [t.name for t in here.list_topics()] and bounds(here, name) == bounds(there, name), name)


@pytest.mark.parametrize("port", ["grpc", "kafka"])
def test_a_copy_has_the_committed_records_at_their_offsets(source, target, there, here, skidway, name, port):
    there.create_topic(name, 2, config={"retention.ms": -1})
    write(source, name, 10, partition=0)
    delete_before(source, name, 4)  # In the middle of a batch.
    with Producer(source.address, transactional_id=name, compression="zstd") as producer:
        for fate in (b"kept", b"aborted", b"also kept", b"aborted"):
            with suppress(KeyError), producer.transaction():
                producer.send(name, fate, key=b"k", headers=[("h", None)], partition=1, timestamp_ms=1234).result()
                if fate == b"aborted":
                    raise KeyError
    wait_for(lambda: bounds(there, name) == [(4, 10), (0, 8)], "the last marker")
    there.seek_group(name, name, 6)

    report = skidway.json("mirror", address(source, port), "--topic", name, "--to-end")
    assert [(t["name"], t["records"], t["lag"]) for t in report["topics"]] == [(name, 8, 0)]
    assert bounds(here, name) == bounds(there, name)
    assert read(target, name, 8) == read(source, name, 8)
    assert commits(here, name) == {(name, 0): 6, (name, 1): 6}
    copy = here.describe_topic(name)
    assert (copy.overridden, copy.mirror.lag, copy.mirror.promoted) == (["retention.ms"], 0, False)

    with Producer(target.address) as producer:
        with pytest.raises(TopicMirroredError, match="topic promote"):
            producer.send(name, b"early", partition=1).result()
        with pytest.raises(DeliveryError):
            producer.flush()
        with pytest.raises(TopicMirroredError, match="at its source"):
            here.alter_topic(name, partitions=3)
        assert [here.promote_topic(name), here.promote_topic(name)] == [True, False]
        assert producer.send(name, b"own", partition=1).result().offset == 8


@pytest.mark.slow
@pytest.mark.parametrize("port", ["grpc", "kafka"])
def test_a_running_mirror_follows_the_source_until_its_topics_are_promoted(source, there, here, skidway, name, port):
    with reserve_port() as reserved:
        listen = f"127.0.0.1:{reserved.getsockname()[1]}"
        words = ("mirror", address(source, port), "--topic", f"{name}*")
        first = skidway.start(*words)
        there.create_topic(name, 1, config={"retention.bytes": 10**9})
        write(source, name, 5)
        await_copy(here, there, name)
        second = skidway.start(*words, "--metrics-listen", listen)
        assert "another mirror has taken over" in skidway.finish(first, code=1)[1]
    there.alter_topic(name, partitions=2, config={"retention.ms": -1}, reset_config=["retention.bytes"])
    write(source, name, 7, partition=1)
    await_copy(here, there, name)
    assert here.describe_topic(name).overridden == ["retention.ms"]
    for offset in (4, 2):  # The second is a rewind.
        there.seek_group(name, name, offset)
        wait_for(lambda at=offset: name in str(here.list_groups()) and set(commits(here, name).values()) == {at}, name)
    assert f'skidway_mirror_copied_records_total{{topic="{name}"}} 7' in str(get(f"http://{listen}/metrics"))
    assert "Its lag was 0" in skidway("topic", "promote", name)[1]
    assert "has been promoted" in skidway.finish(second)[1]


@pytest.mark.slow
def test_killing_the_mirror_and_a_broker_leaves_no_gap_and_no_repeat(source, target, there, here, skidway, name):
    there.create_topic(name, 3)
    done, sent = threading.Event(), []

    def keep_writing():
        with Producer(source.address) as producer:
            while not done.wait(0.005):
                values = [b"%d" % n for n in range(len(sent), len(sent) + 20)]
                producer.send_many(name, values).result()
                sent.extend(values)

    def copied():
        return sum(end or 0 for _, end in bounds(here, name)) if name in str(here.list_topics()) else 0

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        for turn in range(3):
            process, before = skidway.start("mirror", source.address, "--topic", name), len(sent)
            wait_for(lambda n=before: copied() > n, "the mirror to go on")
            if turn == 1:
                target.nodes[2].kill()
                target.nodes[2].start()
                before = len(sent)
                wait_for(lambda n=before: copied() > n, "the mirror to outlast the broker")
            process.kill()
            process.wait()
    finally:
        done.set()
        writer.join()
    skidway("mirror", source.address, "--topic", name, "--to-end")
    assert bounds(here, name) == bounds(there, name)
    assert read(target, name, len(sent)) == read(source, name, len(sent))


@pytest.mark.slow
@pytest.mark.parametrize("port", ["grpc", "kafka"])
def test_it_stops_with_the_cause_if_the_source_lost_records_or_was_made_again(source, there, here, skidway, name, port):
    words = ("mirror", address(source, port), "--topic", name, "--to-end")
    there.create_topic(name, 1)
    write(source, name, 3)
    skidway(*words)
    write(source, name, 6)
    delete_before(source, name, 7)
    assert "Offsets 3 to 6" in skidway(*words, code=1)[1]
    skidway(*words, "--skip-deleted")
    assert bounds(here, name) == [(7, 9)]
    there.delete_topic(name)
    there.create_topic(name, 1)
    write(source, name, 20)
    assert "deleted and made again" in skidway(*words, code=1)[1]
    assert bounds(here, name) == [(7, 9)]


@pytest.mark.slow
def test_it_stops_if_the_source_was_cut_back_even_though_it_has_grown_again(tmp_path, here, skidway, name):
    with Cluster(tmp_path, brokers=3) as source, Admin(source.address) as there:
        there.create_topic(name, assignments=[[2, 3]])
        write(source, name, 3)
        source.nodes[3].kill()
        write(source, name, 3)
        skidway("mirror", source.address, "--to-end")
        source.nodes[2].kill()
        source.nodes[3].start()
        wait_for(lambda: there.describe_topic(name).partitions[0].leader is None, "the leader to be missed")
        there.force_election(name, 0)
        write(source, name, 10)
        for port in ("grpc", "kafka"):
            assert "The source was cut back" in skidway("mirror", address(source, port), "--to-end", code=1)[1]
    assert bounds(here, name) == [(0, 6)]


@pytest.mark.slow
def test_it_says_where_an_empty_copy_begins_and_fails_if_a_group_is_left_out(source, target, there, skidway, name):
    words = ("mirror", source.address, "--topic", name, "--to-end")
    there.create_topic(name, 1)
    skidway(*words)
    write(source, name, 10)
    delete_before(source, name, 7)
    assert "begins at offset 7" in skidway(*words)[1]
    there.seek_group(name, name, 9)
    with Consumer(target.address, name, group=name, auto_commit=False) as member:
        wait_for(lambda: member.poll(0.1), "the member to join")
        assert "it has members here" in skidway(*words, code=1)[1]


@pytest.mark.slow
def test_mistakes_are_named(source, target, there, here, skidway, name):
    there.create_topic(name, 1)
    here.create_topic(name, 1)
    for cause, words in {
        "exists here, and is not mirrored": ("mirror", source.address, "--topic", name, "--to-end"),
        "matches 'absent'": ("mirror", source.address, "--topic", "absent", "--to-end"),
        "the cluster that it would be copied to": ("mirror", target.address),
        "check that the port is Kafka's": ("mirror", f"kafka://{source.address}"),
        "is not mirrored": ("topic", "promote", name),
    }.items():
        assert cause in skidway(*words, code=1)[1]


@pytest.mark.slow
def test_it_logs_in_to_a_secured_source_as_a_user_who_may_only_read(tmp_path, here, skidway, name):
    with Cluster(tmp_path, brokers=1, secure=True) as source:
        files = source.credentials_dir
        security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
        with Admin(source.address, security=security) as there, Producer(source.address, security=security) as producer:
            there.create_topic(name, 1)
            there.create_user("reader", secret="a secret for the reader")
            (tmp_path / "secret").write_text("a secret for the reader\n")
            there.grant("reader", "read", topic=name)
            login = ("--source-ca-file", files / "ca.crt", "--source-user", "reader", "--to-end")
            for end, port in enumerate(("grpc", "kafka"), start=1):
                producer.send(name, b"v").result()
                words = ("mirror", address(source, port), *login, "--source-secret-file")
                skidway(*words, tmp_path / "secret")
                assert bounds(here, name) == [(0, end)]
                assert "Cannot log in" in skidway(*words, files / "admin.secret", code=1)[1]


def test_the_writer_keeps_gaps_of_any_size_and_no_commit_passes_the_records(target, here, name):
    far = 2**33

    def at(offset, *values):
        return stamp(seal_batch(encode_values(values), len(values), 1000, 1000), offset, 7)

    async def copy(*ranges):
        writer = MirrorWriter(target.address.split(","), None, 30)
        try:
            topic = await writer.start(name, MirrorSource(name="a backup", cluster_id="c"), 1, {"retention.ms": "-1"})
            (partition,) = topic.partitions
            began = partition.next_offset, partition.source_epoch
            for batches, next_offset in ranges:
                partition.write(batches, next_offset, source_epoch=7)
            await writer.flush()
            return began, await writer.commit(name, [Commit(topic, 0, 2 * far)])
        finally:
            await writer.close()

    def run(*ranges):
        return io_thread.run_blocking(copy(*ranges))

    assert run(([at(5, b"a", b"b"), at(far, b"c")], far + 3)) == ((0, None), [far + 3])
    target.kill()
    target.start()
    assert run(([at(far + 3, b"d")], far + 4)) == ((far + 3, 7), [far + 4])
    found = [(offset, value) for _, offset, _, value, *_ in read(target, name, 4)]
    assert found == [(5, b"a"), (6, b"b"), (far, b"c"), (far + 3, b"d")]


def test_kafkas_producers_take_no_offset_of_a_mirrored_topic_not_even_for_a_marker(
    source, target, there, here, skidway, name
):
    from confluent_kafka import KafkaException
    from confluent_kafka import Producer as KafkaProducer

    there.create_topic(name, 1)
    skidway("mirror", source.address, "--topic", name, "--to-end")
    with Wire(target.nodes[here.describe_topic(name).partitions[0].leader].kafka_address) as wire:
        assert wire.produce(name, batch(b"a"), 0).error_code == 44
    producer = KafkaProducer({"bootstrap.servers": target.kafka_address, "transactional.id": name, "log_level": 0})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(name, b"refused")
    with pytest.raises(KafkaException):
        producer.commit_transaction(30)
    producer.abort_transaction(30)
    wait_for(lambda: not here.list_transactions(unfinished=True), "the transaction to end")
    assert here.describe_topic(name).partitions[0].log_end_offset == 0
