"""Each limit on size, at its real value and through a real broker: at it all is well, past it comes a clear refusal."""

import zlib

import grpc
import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, Producer, SkidwayError
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import broker_pb2_grpc
from skidway.wire.batch import assemble, read_header, seal_batch
from skidway.wire.compression import Codec, compress
from skidway.wire.errors import Code
from skidway.wire.records import decode_records
from skidway.wire.varint import encode_varint
from tests.integration.broker.serving import Stubs, reason
from tests.integration.limits.lowered import MIB, batch_of, needs_proc, peak_memory
from tests.records import encode_values


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("sizes"), brokers=1) as cluster:
        yield cluster.nodes[1]
        assert "Traceback" not in cluster.nodes[1].log()


@pytest.fixture
def api(broker):
    with Stubs(broker.address) as api:
        yield api


def create(broker, topic, **config):
    with Admin(broker.address) as admin:
        admin.create_topic(topic, config={name.replace("_", "."): value for name, value in config.items()})


def send(api, topic, batch):
    request = pb.ProduceStreamRequest()
    request.batches.add(topic=topic, batch=batch)
    (reply,) = api.broker.ProduceStream(iter([request]), timeout=60)
    return reply.results[0]


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    return caught.value


@pytest.mark.parametrize("limit", [1_048_588, 32 * MIB])
def test_a_batch_of_the_largest_size_is_readable_and_one_byte_more_is_refused(broker, api, limit):
    topic = f"size-{limit}"
    create(broker, topic, **({"max_message_bytes": limit} if limit > 2 * MIB else {}))
    largest = limit - (len(batch_of(bytes(limit - 100))) - (limit - 100))
    assert len(batch_of(bytes(largest))) == limit
    error = send(api, topic, batch_of(bytes(largest + 1))).error
    assert error.code == Code.RECORD_TOO_LARGE and str(limit) in error.message and str(limit + 1) in error.message
    assert not send(api, topic, batch_of(bytes(largest))).HasField("error")
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 64 * MIB)]
    with grpc.insecure_channel(broker.address, options) as channel:
        request = pb.FetchStreamRequest(positions=[{"topic": topic}], max_bytes=1024)
        (reply,) = broker_pb2_grpc.BrokerServiceStub(channel).FetchStream(iter([request]), timeout=60)
    assert [(r.offset, len(r.value)) for r in decode_records(reply.results[0].batches)] == [(0, largest)]


def test_no_topic_may_allow_more_than_32_mebibytes(broker):
    with pytest.raises(SkidwayError, match=f"max.message.bytes.* at most {32 * MIB}"):
        create(broker, "too-generous", max_message_bytes=32 * MIB + 1)


def test_a_request_over_64_mebibytes_is_refused_and_its_connection_still_works(api):
    assert str(64 * MIB) in failure(lambda: api.produce("request", *[bytes(MIB)] * 64)).details()
    assert api.produce("request", b"small")[0].offset == 0


def test_a_plain_produce_holds_up_to_100_000_records(api):
    error = failure(lambda: api.produce("many", *[b""] * 100_001))
    assert reason(error) == "LIMIT_EXCEEDED" and "at most 100000" in error.details()
    assert api.produce("many", *[b""] * 100_000)[-1].offset == 99_999


def test_a_batch_holds_up_to_a_million_records(broker, api):
    create(broker, "million", max_message_bytes=32 * MIB)
    body = encode_values([None] * 1_000_000)
    error = send(api, "million", seal_batch(body, 1_000_001, 0, 0)).error
    assert error.code == Code.RECORD_TOO_LARGE and "limit is 1000000" in error.message
    assert not send(api, "million", seal_batch(body, 1_000_000, 0, 0)).HasField("error")


def test_a_record_holds_up_to_1024_headers(broker, api):
    create(broker, "headers")
    assert "1024" in send(api, "headers", batch_of(b"", [("h", b"")] * 1025)).error.message
    assert not send(api, "headers", batch_of(b"", [("h", b"")] * 1024)).HasField("error")
    assert [len(record.headers) for record in api.read_all("headers")] == [1024]


def test_a_cluster_holds_up_to_20_000_partitions_and_a_request_names_no_more(broker, api):
    with Admin(broker.address) as admin, pytest.raises(SkidwayError, match="limit of 20000"):
        admin.create_topic("wide", partitions=2**31 - 1)
    request = pb.ListOffsetsRequest(queries=[pb.OffsetQuery(topic="wide")] * 20_001)
    assert "at most 20000" in failure(lambda: api.broker.ListOffsets(request, timeout=60)).details()


def expanding(codec, mebibytes):
    if codec is Codec.GZIP:
        packer = zlib.compressobj(1, wbits=31)
        payload = b"".join(packer.compress(bytes(MIB)) for _ in range(mebibytes)) + packer.flush()
    else:
        payload = compress(codec, bytes(mebibytes * MIB))
    return assemble(read_header(batch_of(b"", codec=codec)), payload)


@needs_proc
def test_a_batch_that_expands_past_48_mebibytes_is_refused_without_being_expanded(skidway_broker):
    create(skidway_broker, "t", max_message_bytes=32 * MIB)
    before = peak_memory(skidway_broker.pid)
    with Stubs(skidway_broker.address) as api:
        for codec in (Codec.GZIP, Codec.SNAPPY, Codec.LZ4, Codec.ZSTD):
            error = send(api, "t", expanding(codec, 512)).error
            assert error.code == Code.RECORD_TOO_LARGE and str(48 * MIB) in error.message, codec
    assert peak_memory(skidway_broker.pid) - before < 300 * MIB
    with Producer(skidway_broker.address) as producer:
        assert producer.send("t", b"first").result().offset == 0


@needs_proc
def test_a_request_of_millions_of_empty_fields_is_refused_without_being_decoded(skidway_broker):
    records = pb.ProduceRequest(records=[{}]).SerializeToString() * 5_000_000
    headers = pb.NewRecord(headers=[{}]).SerializeToString() * 5_000_000
    one_record = records[:1] + encode_varint(len(headers) // 2) + headers  # That function doubles what it is given.
    batches = pb.ProduceStreamRequest(batches=[{}]).SerializeToString() * 5_000_000
    before = peak_memory(skidway_broker.pid)
    with Stubs(skidway_broker.address) as api:
        produce = api.channel.unary_unary("/skidway.v1.BrokerService/Produce")
        stream = api.channel.stream_stream("/skidway.v1.BrokerService/ProduceStream")
        for call in (lambda: produce(records), lambda: produce(one_record), lambda: list(stream(iter([batches])))):
            assert "more than 1000000 fields" in failure(call).details()
    assert peak_memory(skidway_broker.pid) - before < 200 * MIB


def test_a_request_that_is_not_protobuf_is_refused(api):
    produce = api.channel.unary_unary("/skidway.v1.BrokerService/Produce")
    stream = api.channel.stream_stream("/skidway.v1.BrokerService/ProduceStream")
    for call in (lambda: produce(b"\xff"), lambda: produce(b"\xff" * 5 * MIB), lambda: list(stream(iter([b"\xff"])))):
        with pytest.raises(grpc.RpcError, match="check the stubs") as caught:
            call()
        assert reason(caught.value) == "INVALID_ARGUMENT"
