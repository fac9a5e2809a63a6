"""No request holds the event loop for long, however it is shaped, and its answer is still right."""

import json
import time
import urllib.parse
import urllib.request

import grpc
import pytest

from skidway.v1 import admin_pb2, group_pb2
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import seal_batch
from skidway.wire.compression import Codec
from skidway.wire.errors import Code
from skidway.wire.records import encode_record
from tests.integration.broker.serving import reason
from tests.integration.limits.lowered import batch_of
from tests.integration.limits.turns import measured_broker

_NOW = time.time_ns() // 1_000_000 - 1_000_000
_MANY = 20_000


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with measured_broker(tmp_path_factory.mktemp("turns")) as measured:
        yield measured


@pytest.fixture(autouse=True)
def short_turns(broker):
    with broker.short_turns():
        yield


def empty_records(count, headers=0, codec=Codec.NONE):
    """A millisecond later for every two thousand."""
    body = b"".join(encode_record(n, n // 2000, None, None, [("", None)] * headers) for n in range(count))
    return seal_batch(body, count, _NOW, _NOW + (count - 1) // 2000, codec=codec)


def stream_produce(api, topic, batches):
    request = pb.ProduceStreamRequest(batches=[{"topic": topic, "batch": batch} for batch in batches])
    (reply,) = api.broker.ProduceStream(iter([request]), timeout=120)
    assert not any(result.HasField("error") for result in reply.results)
    return [result.base_offset for result in reply.results]


def stream_fetch(api, positions):
    (reply,) = api.broker.FetchStream(iter([pb.FetchStreamRequest(positions=positions)]), timeout=120)
    return reply.results


@pytest.mark.parametrize("codec", [Codec.NONE, Codec.ZSTD])
def test_a_batch_of_95000_records_is_written_searched_by_time_and_read(broker, codec):
    topic = f"empty-{codec.name}"
    broker.create_topic(topic)
    assert stream_produce(broker, topic, [empty_records(95_000, codec=codec)]) == [0]
    queries = [{"topic": topic, "timestamp_ms": _NOW + n} for n in range(62)]
    found = broker.broker.ListOffsets(pb.ListOffsetsRequest(queries=queries), timeout=120).results
    assert [r.offset for r in found if r.HasField("offset")] == list(range(0, 95_000, 2000))
    assert broker.kafka.list_offset(topic, _NOW + 47).offset == 94_000
    assert [r.offset for r in broker.fetch(topic, max_bytes=3 << 20).records] == list(range(95_000))
    query = urllib.parse.urlencode({"request": json.dumps({"topic": topic, "max_bytes": 200_000})})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{broker.http_address}/api/Fetch?{query}"
    ) as page:
        assert len(json.load(page)["records"]) > 10_000

    asked = group_pb2.Subscription(group=topic, topics=[topic], no_acks=True, max_bytes=3 << 20)
    replies, offsets = broker.groups.Subscribe(iter([group_pb2.SubscribeRequest(subscription=asked)]), timeout=120), []
    while len(offsets) < 95_000:
        offsets += [record.offset for record in next(replies).delivery.records]
    replies.cancel()
    assert offsets == list(range(95_000))


def test_a_batch_of_300000_headers(broker):
    broker.create_topic("headers")
    stream_produce(broker, "headers", [empty_records(300, headers=1000)])
    assert [len(record.headers) for record in broker.fetch("headers", offset=299).records] == [1000]
    request = pb.ProduceRequest(topic="headers", records=[{"headers": [{"name": "h"}] * 1000}] * 200)
    assert broker.broker.Produce(request, timeout=120).results[-1].offset == 499


def test_a_plain_write_of_100000_records(broker):
    broker.create_topic("plain")
    assert [result.offset for result in broker.produce("plain", *[b""] * 100_000)] == list(range(100_000))


def test_a_request_of_too_many_fields(broker):
    with pytest.raises(grpc.RpcError) as caught:
        broker.channel.unary_unary("/skidway.v1.BrokerService/Metadata")(b"\x0a\x00" * 1_000_001, timeout=120)
    assert reason(caught.value) == "LIMIT_EXCEEDED"


def test_20000_batches_positions_and_queries(broker):
    broker.create_topic("wide")
    assert stream_produce(broker, "wide", [batch_of(b"")] * _MANY) == list(range(_MANY))
    results = stream_fetch(broker, [{"topic": "wide", "offset": _MANY - 1}] * _MANY)
    assert [bool(result.batches) for result in results] == [True] * _MANY
    found = broker.broker.ListOffsets(pb.ListOffsetsRequest(queries=[{"topic": "wide"}] * _MANY), timeout=120)
    assert [result.high_watermark for result in found.results] == [_MANY] * _MANY


def test_20000_topics(broker):
    topics = broker.broker.Metadata(pb.MetadataRequest(topics=[f"no-{n}" for n in range(_MANY)]), timeout=120).topics
    assert [topic.error.code for topic in topics] == [Code.UNKNOWN_TOPIC] * _MANY


def test_a_commit_of_50000_offsets(broker):
    offsets = [{"topic": "t", "offset": n} for n in range(50_000)]
    reply = broker.groups.Commit(group_pb2.CommitRequest(group="g", offsets=offsets), timeout=120)
    assert [result.HasField("error") for result in reply.results] == [False] * 50_000
    assert broker.admin.DescribeGroup(admin_pb2.DescribeGroupRequest(name="g")).partitions[0].committed_offset == 49_999


def test_a_kafka_write_and_a_fetch_session_of_60000_partitions(broker):
    data = [{"name": "absent", "partition_data": [{"index": n} for n in range(60_000)]}]
    assert len(broker.kafka.call("Produce", 12, acks=1, topic_data=data).responses[0].partition_responses) == 60_000
    asked = [{"topic": "absent", "partitions": [{"partition": n} for n in range(60_000)]}]
    assert len(broker.kafka.call("Fetch", 12, session_epoch=0, topics=asked).responses[0].partitions) == 60_000
