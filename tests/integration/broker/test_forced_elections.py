"""Partitions lose their only complete replica, are forced to elect another, and are rewritten beneath their readers."""

import asyncio
import json
import queue

import grpc
import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, AsyncAdmin, Consumer, Election, InvalidArgumentError, LogTruncatedError, Producer
from skidway.v1 import group_pb2, group_pb2_grpc
from tests.integration.broker.serving import Stubs, reason
from tests.integration.operations.commands import skidway
from tests.waiting import wait_for

LOST = 4
"""It has no vote, so the cluster also bears the loss of one other broker."""


def on_lost_broker(admin, topic):
    return [p for p in admin.describe_topic(topic).partitions if LOST in p.replicas]


def read(consumer, count):
    values = []
    wait_for(lambda: values.extend(r.value for r in consumer.poll(0.1)) or len(values) >= count, f"{count} records")
    return values


def subscribe(api, topic):
    requests = queue.SimpleQueue()
    requests.put(group_pb2.SubscribeRequest(subscription={"group": "g", "topics": [topic], "no_acks": True}))
    return group_pb2_grpc.GroupServiceStub(api.channel).Subscribe(iter(requests.get, None), timeout=120), requests


def test_one_command_revives_the_partitions_and_each_kind_of_reader_is_told_what_it_lost(tmp_path):
    with Cluster(tmp_path, brokers=4) as cluster, Admin(cluster.address) as admin:
        for topic, replicas in {"a": 2, "b": 2, "single": 1}.items():
            admin.create_topic(topic, partitions=12, replicas=replicas)
        index, (behind,) = next((p.partition, set(p.replicas) - {LOST}) for p in on_lost_broker(admin, "a"))
        stuck = {t: [p.partition for p in on_lost_broker(admin, t) if behind in p.replicas] for t in ("a", "b")}
        assert len(stuck["a"]) > 1 and stuck["b"]
        singles = [p.partition for p in on_lost_broker(admin, "single")]
        bystander = cluster.nodes[min({1, 2, 3} - {behind})].address
        assert admin.force_elections(all_topics=True) == []

        def write(*values):
            with Producer(bystander) as producer:
                producer.send_many("a", list(values), partition=index).result()

        write(b"kept")
        cluster.nodes[behind].stop()
        write(b"lost", b"lost too")
        with (
            Consumer(bystander, ["a"]) as reader,
            Consumer(bystander, ["a"], start="latest") as latecomer,
            Stubs(bystander) as api,
        ):
            assert read(reader, 3) == [b"kept", b"lost", b"lost too"]
            assert latecomer.position("a", index) == 3
            state = latecomer._core._subscription.find(("a", index))
            wait_for(lambda: latecomer.poll(0.1) or state.buffer.verified, "a first, empty reply")
            one, everything = api.fetch("a", index, max_records=1), api.fetch("a", index)
            stream, requests = subscribe(api, "a")
            assert len(next(reply for reply in stream if reply.HasField("delivery")).delivery.records) == 3

            cluster.nodes[LOST].kill()
            wait_for(lambda: admin.describe_topic("a").partitions[index].leader is None, "the leader to be missed")
            cluster.nodes[behind].start()
            for consumer in (reader, latecomer):  # So that they next meet a log that is as long as before.
                consumer.pause()

            def force(*words, **options):
                done = skidway("topic", "force-election", *words, "--json", "--bootstrap", bystander, **options)
                return [Election(**election) for election in json.loads(done.stdout)["elections"]]

            planned = [Election("a", partition, [LOST], [behind], None) for partition in stuck["a"]]
            wait_for(lambda: force("a", "--dry-run") == planned, "the replicas to be live")
            assert force("a", index, "--dry-run") == planned[:1]
            assert [e.leader for e in force("a", "--accept-data-loss")] == [behind] * len(planned)

            async def still_leaderless():
                async with AsyncAdmin(bystander) as other:
                    return {e.topic for e in await other.force_elections(all_topics=True, dry_run=True)}

            assert asyncio.run(still_leaderless()) >= {"b", "single"}
            forced = force("--all", "--accept-data-loss", code=1)
            assert [(e.topic, e.partition, e.leader) for e in forced if not e.topic.startswith("__")] == [
                *(("b", partition, behind) for partition in stuck["b"]),
                *(("single", partition, None) for partition in singles),
            ]

            write(b"new 1", b"new 2", b"new 3")
            for consumer in (reader, latecomer):
                consumer.resume()
                with pytest.raises(LogTruncatedError, match="Seek to 1 ") as caught:
                    consumer.poll(60)
                assert (caught.value.topic, caught.value.partition, caught.value.offset) == ("a", index, 1)
            reader.seek("a", index, 1)
            assert read(reader, 3) == [b"new 1", b"new 2", b"new 3"]

            assert len(api.fetch("a", index, one.next_offset, last_epoch=one.last_epoch).records) == 3
            with pytest.raises(grpc.RpcError, match="no further than offset 1") as caught:
                api.fetch("a", index, everything.next_offset, last_epoch=everything.last_epoch)
            assert (caught.value.code(), reason(caught.value)) == (grpc.StatusCode.OUT_OF_RANGE, "LOG_TRUNCATED")
            with pytest.raises(grpc.RpcError) as caught:
                list(stream)
            requests.put(None)
            assert reason(caught.value) == "LOG_TRUNCATED"


@pytest.mark.parametrize("arguments", [{}, {"topic": "t", "all_topics": True}])
def test_the_scope_must_be_chosen(arguments):
    with Admin("127.0.0.1:1") as admin, pytest.raises(InvalidArgumentError, match="all_topics"):
        admin.force_elections(**arguments)
