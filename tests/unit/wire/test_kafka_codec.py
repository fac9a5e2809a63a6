"""The generated Kafka codec: against kafka-python's, which shares no code with it, and against damaged bytes."""

import random
import struct
import subprocess
import sys

import pytest
from kafka.protocol import admin, consumer, metadata, producer, sasl

from skidway.wire.kafka.frames import Request, read_request, read_response, write_request, write_response
from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.messages.api_versions import ApiVersionsResponse
from skidway.wire.kafka.messages.fetch import FetchableTopicResponse, FetchResponse, PartitionData
from skidway.wire.kafka.messages.join_group import JoinGroupResponse
from skidway.wire.kafka.messages.metadata import MetadataRequest
from skidway.wire.kafka.messages.produce import PartitionProduceData, ProduceRequest, TopicProduceData
from skidway.wire.kafka.reading import MAX_ITEMS, MAX_UNKNOWN_TAGS, Malformed, read
from skidway.wire.kafka.writing import to_bytes
from tests.kafka_samples import every_message, sample

THEIRS = {name: getattr(module, name) for module in (admin, consumer, metadata, producer, sasl) for name in dir(module)}
METADATA_1, METADATA_9 = struct.pack(">hhih", 3, 1, 1, -1), struct.pack(">hhihb", 3, 9, 1, -1, 0)


def successful(message):
    """kafka-python reads a failed ApiVersions as version 0, whatever it is told."""
    if isinstance(message, ApiVersionsResponse):
        message.error_code = 0
    return message


def test_every_version_of_every_message_comes_back_whole_and_is_refused_when_cut():
    rng = random.Random(1)
    for kind, version in every_message():
        for _ in range(3):
            message = sample(kind, version, rng)
            data = memoryview(to_bytes(message, version))
            assert read(kind, version, data) == (message, len(data))
        for length in rng.sample(range(len(data)), min(len(data), 20)):
            with pytest.raises(Malformed):
                read(kind, version, data[:length])


def test_kafka_python_reads_what_is_written_and_writes_the_same_bytes():
    rng, compared = random.Random(2), 0
    for kind, version in every_message():
        theirs = THEIRS.get(kind.__name__)
        if theirs is None or not theirs.min_version <= version <= theirs.max_version:
            continue
        data = to_bytes(successful(sample(kind, version, rng, tags=False)), version)
        decoded = theirs.decode(data, version=version)
        decoded._header = None  # The library leaves it unset, and then reads it.
        assert bytes(decoded.encode(version=version)) == data, (kind, version)
        compared += 1
    assert compared > 400


def test_headers_are_those_of_kafka_python():
    rng = random.Random(3)
    for key, version in [(3, 8), (3, 9), (18, 2), (18, 3)]:
        api = APIS[key]
        request = Request(key, version, 77, "é", sample(api.request_type(), version, rng))
        data = b"".join(write_request(request))
        header = THEIRS[f"{api.name}Request"].decode(data, version, header=True, framed=True).header
        assert (header.request_api_version, header.correlation_id, header.client_id) == (version, 77, "é")
        assert read_request(api.request_type(), memoryview(data)[4:]).body == request.body

        response = successful(sample(api.response_type(), version, rng, tags=False))
        data = b"".join(write_response(key, version, 77, response))
        theirs = THEIRS[f"{api.name}Response"].decode(data, version=version, header=True, framed=True)
        assert theirs.encode(header=True, framed=True) == data
        assert read_response(key, version, type(response), memoryview(data)[4:]) == (77, response)


def test_damaged_bytes_are_refused_or_give_a_message_that_can_be_written():
    rng, decoded, refused = random.Random(4), 0, 0
    for kind, version in every_message():
        sound = to_bytes(sample(kind, version, rng), version)
        for _ in range(40 if sound else 0):
            data = bytearray(sound)
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
            try:
                message, _ = read(kind, version, memoryview(data))
            except Malformed:
                refused += 1
            else:
                to_bytes(message, version)
                decoded += 1
    assert min(decoded, refused) > 3000


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (METADATA_1[:9], "its header"),
        (METADATA_1 + struct.pack(">ih", 1, -1), "a value is required"),
        (METADATA_1 + struct.pack(">i", -2), "a length of -2"),
        (METADATA_1 + struct.pack(">ih2s", 1, 2, b"\xff\xfe"), "not UTF-8"),
        (METADATA_1 + struct.pack(">i", MAX_ITEMS + 1) + bytes(2 * MAX_ITEMS + 2), "more than 65536 items"),
        (METADATA_9 + b"\xff\xff\xff\xff\x07\x02a", "more than 65536 items"),
        (METADATA_9 + b"\xff" * 10_000, "31 bits"),
        (METADATA_9 + b"\x02\x81\x80\x04" + bytes(70_000), "a string of 65536 bytes"),
        (METADATA_9 + b"\x7f" + b"\x01\x01\x00\x00" * 126 + bytes(4), f"more than {MAX_UNKNOWN_TAGS} tagged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_a_limit_or_makes_no_sense_is_refused_with_the_reason(data, reason):
    with pytest.raises(Malformed, match=reason):
        read_request(MetadataRequest, memoryview(data))


def test_unknown_tagged_fields_are_skipped():
    header = struct.pack(">hhih", 3, 9, 1, -1) + b"\x01\x05\x02ab"
    body = read_request(MetadataRequest, memoryview(header + b"\x02\x02t\x01\x07\x01x" + b"\x01\x00\x00\x00")).body
    assert ([topic.name for topic in body.topics], body.allow_auto_topic_creation) == (["t"], True)


def test_none_is_written_as_empty_in_a_version_without_null():
    reply = JoinGroupResponse(protocol_name=None)
    names = [read(JoinGroupResponse, v, memoryview(to_bytes(reply, v)))[0].protocol_name for v in (6, 7)]
    assert names == ["", None]


@pytest.mark.parametrize("size", [2**bits + more for bits in (7, 14, 21) for more in (-2, -1)])
def test_a_length_on_either_side_of_each_varint_boundary_comes_back(size):
    batch = PartitionProduceData(0, bytes(size))
    assert read(PartitionProduceData, 9, memoryview(to_bytes(batch, 9)))[0] == batch


@pytest.mark.parametrize("version", [8, 13])
def test_batches_are_not_copied_in_either_direction(version):
    records = b"batches"
    reply = FetchResponse(responses=[FetchableTopicResponse(partitions=[PartitionData(records=records)])])
    assert any(piece is records for piece in write_response(1, version, 1, reply))

    request = ProduceRequest(topic_data=[TopicProduceData(partition_data=[PartitionProduceData(0, records)])])
    data = to_bytes(request, version)
    found = read(ProduceRequest, version, memoryview(data))[0].topic_data[0].partition_data[0].records
    assert (found, found.obj is data) == (records, True)


def test_no_message_is_loaded_before_its_first_use():
    code = "import sys, skidway.wire.kafka.frames, skidway.wire.kafka.messages; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if name.startswith("skidway.wire.kafka.messages.")] == []
