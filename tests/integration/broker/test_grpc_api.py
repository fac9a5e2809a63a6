"""The gRPC API as a client in any language meets it: generated stubs, and one address of three."""

import queue
import uuid

import grpc
import pytest
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from skidway.broker.testing import Cluster
from skidway.v1 import admin_pb2, errors_pb2
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import seal_batch
from skidway.wire.compression import Codec
from skidway.wire.records import decode_records, encode_record
from tests.integration.broker.serving import Stubs, reason

Status = grpc.StatusCode


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("api"), auto_create_topics=False) as cluster:
        yield cluster


@pytest.fixture
def api(cluster):
    with Stubs(cluster.nodes[1].address) as stubs:
        yield stubs


def create(api, **fields):
    name = uuid.uuid4().hex
    fields["config"] = {"retention.ms": "-1"} | fields.get("config", {})  # Many of these records are from 1970.
    api.admin.CreateTopic(admin_pb2.CreateTopicRequest(name=name, **fields), timeout=60)
    return name


def failure(call, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **keywords)
    return caught.value.code(), reason(caught.value), caught.value.details()


def batch_of(*values, count=None, codec=Codec.NONE):
    body = b"".join(encode_record(index, 0, None, value) for index, value in enumerate(values))
    return seal_batch(body, count or len(values), 1000, 1000, codec=codec)


def stream_produce(api, topic, partition, batch, **fields):
    request = pb.ProduceStreamRequest(
        batches=[pb.PartitionBatch(topic=topic, partition=partition, batch=batch)], **fields
    )
    (response,) = api.broker.ProduceStream(iter([request]), timeout=60)
    return response.results[0]


def ends(api, topic):
    return [p.log_end_offset for p in api.admin.DescribeTopic(admin_pb2.DescribeTopicRequest(name=topic)).offsets]


def test_the_json_form_of_produce_and_fetch(api):
    topic = create(api)
    request = json_format.ParseDict(
        {"topic": topic, "records": [{"key": "aw==", "value": "dg=="}]}, pb.ProduceRequest()
    )
    assert json_format.MessageToDict(api.broker.Produce(request)) == {"results": [{"partition": 0, "offset": "0"}]}
    reply = api.fetch(topic)
    assert [(r.offset, r.key, r.value) for r in reply.records] == [(0, b"k", b"v")]
    assert (reply.next_offset, reply.high_watermark, len(reply.topic_id)) == (1, 1, 32)


def test_every_broker_serves_every_partition(cluster, api):
    topic = create(api, partitions=3)
    for node, broker in cluster.nodes.items():
        with Stubs(broker.address) as other:
            results = other.produce(topic, b"a", b"b", b"c")
            assert sorted((r.partition, r.offset) for r in results) == [(p, node - 1) for p in range(3)]
            assert [len(other.read_all(topic, p)) for p in range(3)] == [node] * 3


def test_keys_go_where_the_java_client_sends_them(api):
    topic = create(api, partitions=12)
    expected = {b"21": 0, b"foobar": 6, b"a-little-bit-long-string": 8, b"abc": 3, b"": 9}
    assert {key: api.produce(topic, b"v", key=key)[0].partition for key in expected} == expected


def test_null_empty_and_repeated_headers_come_back_as_sent(api):
    topic = create(api)
    headers = [pb.Header(name="h", value=b""), pb.Header(name="h"), pb.Header(name="é", value=b"\xff")]
    sent = [pb.NewRecord(timestamp_ms=5), pb.NewRecord(key=b"", value=b"", headers=headers, timestamp_ms=3)]
    api.broker.Produce(pb.ProduceRequest(topic=topic, records=sent))
    assert api.read_all(topic) == [
        pb.Record(offset=0, timestamp_ms=5),
        pb.Record(offset=1, key=b"", value=b"", headers=headers, timestamp_ms=3),
    ]


@pytest.mark.parametrize("sequence", [0, 32_767, 2**40])
def test_a_repeat_with_a_producer_id_is_stored_once_through_any_broker(cluster, api, sequence):
    topic = create(api, partitions=3)
    values = [b"%d" % n for n in range(7)]
    first = api.produce(topic, *values, producer_id="me", sequence=sequence)
    with Stubs(cluster.nodes[2].address) as other:
        assert other.produce(topic, *values, producer_id="me", sequence=sequence) == first
    assert sum(ends(api, topic)) == 7
    api.produce(topic, *values, producer_id="me", sequence=sequence + 1)
    assert sum(ends(api, topic)) == 14


def test_a_request_larger_than_a_batch_is_split_in_order(api):
    topic = create(api, config={"max.message.bytes": "1000"})
    values = [b"%03d" % n * 100 for n in range(20)]
    assert [r.offset for r in api.produce(topic, *values)] == list(range(20))
    assert [r.value for r in api.read_all(topic)] == values


def test_an_oversized_record_is_refused_with_both_sizes_and_nothing_is_written(api):
    topic = create(api, config={"max.message.bytes": "1000"})
    code, why, message = failure(api.produce, topic, b"small", b"x" * 1000)
    assert (code, why) == (Status.INVALID_ARGUMENT, "RECORD_TOO_LARGE")
    assert "1070" in message and "allows 1000" in message
    assert api.produce(topic, b"later")[0].offset == 0


def test_a_batch_that_expands_past_four_mebibytes_is_read_with_default_limits(api):
    topic = create(api)
    values = [bytes([n]) * 500_000 for n in range(20)]
    assert not stream_produce(api, topic, 0, batch_of(*values, codec=Codec.ZSTD)).HasField("error")
    assert len(api.fetch(topic, max_bytes=2**30).records) == 8
    assert len(api.fetch(topic, max_bytes=1024).records) == 1
    assert [r.value for r in api.read_all(topic)] == values


@pytest.mark.parametrize(
    ("batch", "code"),
    [
        (batch_of(b"v")[:-1] + b"\x07", errors_pb2.ERROR_CODE_CORRUPT_BATCH),
        (batch_of(b"v")[:30], errors_pb2.ERROR_CODE_CORRUPT_BATCH),
        (b"", errors_pb2.ERROR_CODE_CORRUPT_BATCH),
        (batch_of(b"v", count=2), errors_pb2.ERROR_CODE_INVALID_RECORD),
        (batch_of(bytes(60_000_000), codec=Codec.ZSTD), errors_pb2.ERROR_CODE_RECORD_TOO_LARGE),
    ],
    ids=["flipped", "cut", "empty", "false count", "bomb"],
)
def test_a_bad_batch_is_refused_and_changes_nothing(api, batch, code):
    topic = create(api)
    error = stream_produce(api, topic, 0, batch).error
    assert (error.code, error.outcome_unknown) == (code, False)
    assert ends(api, topic) == [0]


def test_leader_only_stops_forwarding(api):
    topic = create(api, partitions=3)
    leaders = [p.leader for p in api.broker.Metadata(pb.MetadataRequest(topics=[topic])).topics[0].partitions]
    codes = [stream_produce(api, topic, p, batch_of(b"v"), leader_only=True).error.code for p in range(3)]
    assert codes == [0 if leader == 1 else errors_pb2.ERROR_CODE_NOT_LEADER for leader in leaders]
    assert sorted(leaders) == [1, 2, 3]


@pytest.mark.parametrize("partition", range(3))
def test_a_waiting_fetch_over_several_leaders_wakes_for_any_of_them(api, partition):
    topic = create(api, partitions=3)
    requests = queue.Queue()
    replies = api.broker.FetchStream(iter(requests.get, None), timeout=30)
    positions = [pb.FetchPosition(topic=topic, partition=p) for p in range(3)]
    requests.put(pb.FetchStreamRequest(request_id=1, positions=positions, max_wait_ms=60_000))
    requests.put(pb.FetchStreamRequest(request_id=2, positions=positions, max_wait_ms=60_000))
    assert [result.batches for result in next(replies).results] == [b""] * 3
    api.produce(topic, b"wake", partition=partition)
    values = [[r.value for r in decode_records(result.batches)] for result in next(replies).results]
    assert values == [[b"wake"] if p == partition else [] for p in range(3)]
    requests.put(None)


def test_a_bad_request_right_behind_a_good_one_ends_the_stream_with_its_reason(api):
    topic = create(api)
    good = pb.FetchStreamRequest(positions=[pb.FetchPosition(topic=topic)])
    replies = api.broker.FetchStream(iter([good, pb.FetchStreamRequest(max_bytes=-1)]), timeout=30)
    assert failure(list, replies)[1] == "INVALID_ARGUMENT"
    good = pb.ProduceStreamRequest(batches=[pb.PartitionBatch(topic="absent")])
    replies = api.broker.ProduceStream(iter([good, pb.ProduceStreamRequest(timeout_ms=-1)]), timeout=30)
    assert failure(list, replies)[1] == "INVALID_ARGUMENT"


def test_min_bytes_gathers_several_writes_into_one_reply(api):
    topic = create(api)
    request = pb.FetchStreamRequest(positions=[pb.FetchPosition(topic=topic)], min_bytes=3000, max_wait_ms=60_000)
    replies = api.broker.FetchStream(iter([request]), timeout=30)
    for _ in range(3):
        api.produce(topic, bytes(1000))
    assert [r.offset for r in decode_records(next(replies).results[0].batches)] == [0, 1, 2]


def test_offsets_by_time(api):
    topic = create(api)
    api.broker.Produce(pb.ProduceRequest(topic=topic, records=[pb.NewRecord(timestamp_ms=t) for t in (10, 30, 20)]))
    queries = [pb.OffsetQuery(topic=topic, timestamp_ms=t) for t in (0, 15, 31)]
    results = api.broker.ListOffsets(pb.ListOffsetsRequest(queries=queries)).results
    assert [r.offset if r.HasField("offset") else None for r in results] == [0, 1, None]


def test_wrong_places_are_named(api):
    topic = create(api)
    assert failure(api.produce, "absent", b"v")[:2] == (Status.NOT_FOUND, "UNKNOWN_TOPIC")
    assert failure(api.fetch, "absent")[:2] == (Status.NOT_FOUND, "UNKNOWN_TOPIC")
    assert failure(api.produce, topic, b"v", partition=1)[1] == "UNKNOWN_PARTITION"
    assert failure(api.fetch, topic, partition=-1)[1] == "UNKNOWN_PARTITION"
    assert failure(api.fetch, topic, offset=1)[:2] == (Status.OUT_OF_RANGE, "OFFSET_OUT_OF_RANGE")
    assert failure(api.fetch, topic, topic_id="0" * 32)[1] == "UNKNOWN_TOPIC"
    assert failure(api.produce, topic)[1] == "INVALID_ARGUMENT"
    assert failure(api.produce, "__skidway_commits", b"v", key=b"k")[1] == "INVALID_TOPIC"


@pytest.mark.parametrize(
    ("fields", "why", "words"),
    [
        ({"name": "a/b"}, "INVALID_TOPIC", "a-z"),
        ({"name": "x" * 100_000}, "INVALID_TOPIC", "249"),
        ({"replicas": 4}, "INVALID_REPLICAS", "has 3 broker"),
        ({"partitions": 0}, "INVALID_PARTITIONS", "1 or more"),
        ({"partitions": 2**31 - 1}, "INVALID_PARTITIONS", "20000"),
        ({"config": {"retention": "1"}}, "INVALID_CONFIG", "did you mean retention.ms"),
        ({"config": {"retention.ms": "soon"}}, "INVALID_CONFIG", "whole number"),
        ({"config": {"min.insync.replicas": "4"}}, "INVALID_CONFIG", "3 replica"),
    ],
)
def test_a_bad_topic_is_refused_with_the_remedy(api, fields, why, words):
    before = api.admin.ListTopics(admin_pb2.ListTopicsRequest())
    _, seen, message = failure(api.admin.CreateTopic, admin_pb2.CreateTopicRequest(**{"name": "bad", **fields}))
    assert seen == why and words in message
    assert [t.name for t in api.admin.ListTopics(admin_pb2.ListTopicsRequest()).topics] == [
        t.name for t in before.topics
    ]


def test_a_repeated_admin_call_gets_the_first_outcome(api):
    request = admin_pb2.CreateTopicRequest(name="once", request_id="r1")
    assert api.admin.CreateTopic(request).created and api.admin.CreateTopic(request).created
    assert failure(api.admin.CreateTopic, admin_pb2.CreateTopicRequest(name="once"))[1] == "TOPIC_EXISTS"
    assert not api.admin.CreateTopic(admin_pb2.CreateTopicRequest(name="once", if_missing=True)).created


def test_a_topic_grows_and_changes_settings_all_or_nothing(api):
    topic = create(api, config={"retention.ms": "5000000"})
    alter = admin_pb2.AlterTopicRequest
    assert (
        failure(api.admin.AlterTopic, alter(name=topic, partitions=0, config={"flush.ms": "5"}))[1]
        == "INVALID_PARTITIONS"
    )
    api.admin.AlterTopic(alter(name=topic, partitions=3, config={"flush.messages": "1"}, reset_config=["retention.ms"]))
    described = api.admin.DescribeTopic(admin_pb2.DescribeTopicRequest(name=topic))
    assert list(described.overridden) == ["flush.messages"]
    assert api.produce(topic, b"v", partition=2)[0].offset == 0


def test_producer_ids_differ_between_brokers(cluster):
    ids = []
    for broker in cluster.nodes.values():
        with Stubs(broker.address) as stubs:
            ids += [stubs.broker.CreateProducer(pb.CreateProducerRequest()).producer_id for _ in range(2)]
    assert len(set(ids)) == 6


def test_health_and_reflection(api):
    health = health_pb2_grpc.HealthStub(api.channel)
    for service in ("", "liveness", "skidway.v1.BrokerService"):
        assert (
            health.Check(health_pb2.HealthCheckRequest(service=service)).status
            == health_pb2.HealthCheckResponse.SERVING
        )
    services = set(ProtoReflectionDescriptorDatabase(api.channel).get_services())
    assert {f"skidway.v1.{name}Service" for name in ("Broker", "Group", "Admin", "Replication")} <= services
