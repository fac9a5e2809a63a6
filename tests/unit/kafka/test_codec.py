"""Cutting bytes into requests, checking them, and laying out the one reply that the library does not."""

import random
import struct
import tracemalloc

import pytest
from kafka.errors import for_code

from skidway.broker.kafka_api.apis import APIS, max_request_bytes
from skidway.broker.kafka_api.codec import CONSUMER_GROUP_HEARTBEAT, Codec, Request, Struct
from skidway.broker.kafka_api.coordinators import group_error
from skidway.broker.kafka_api.errors import error_of
from skidway.broker.kafka_api.framing import Hangup, Inbox
from skidway.broker.kafka_api.shapes import MAX_ITEMS, MAX_TAGS
from skidway.wire.errors import Code, Fault
from tests.integration.kafka.wire import MESSAGES, frame

SERVED = [
    (api.name, version)
    for key, api in APIS.items()
    if key != CONSUMER_GROUP_HEARTBEAT
    for version in range(api.oldest, api.newest + 1)
]
METADATA_1, METADATA_9 = struct.pack(">hhih", 3, 1, 1, -1), struct.pack(">hhihb", 3, 9, 1, -1, 0)


@pytest.fixture(scope="module")
def codec():
    return Codec()


def filled(kind):
    """Fields for a message, with something in every string and list."""
    simple = {"string": "text", "bytes": b"data", "records": b"data", "[]string": ["a", "b"], "[]int32": [1, 2]}
    fields = {name: simple[field._json["type"]] for name, field in kind.fields.items() if field._json["type"] in simple}
    return fields | {name: [filled(f.data_class)] * 2 for name, f in kind.fields.items() if f.is_struct_array()}


def sample(api, version):
    fields = filled(MESSAGES[api + "Request"])
    return frame(api, version, **{name: value for name, value in fields.items() if name != "cluster_id"})[4:]


def test_every_request_decodes_whole_and_is_refused_when_cut_anywhere(codec):
    for api, version in SERVED:
        data = memoryview(sample(api, version))
        request = codec.decode(data)
        assert (request.client_id, request.body) == ("wire", MESSAGES[api + "Request"].decode(data, version, True))
        for length in range(10, len(data)):
            with pytest.raises(Hangup):
                codec.decode(data[:length])


def test_a_damaged_request_is_decoded_or_refused_and_nothing_else(codec):
    rng, decoded, refused = random.Random(1), 0, 0
    for api, version in SERVED:
        sound = sample(api, version)
        for _ in range(100):
            data = bytearray(sound)
            for _ in range(rng.randint(1, 3)):
                data[rng.randrange(8, len(data))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
            try:
                codec.decode(memoryview(bytes(data)))
                decoded += 1
            except Hangup:
                refused += 1
    assert min(decoded, refused) > 1000


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (METADATA_1 + struct.pack(">ih", 1, -1), "a value is required"),
        (METADATA_1 + struct.pack(">i", -2), "a length of -2"),
        (METADATA_1 + struct.pack(">ih2s", 1, 2, b"\xff\xfe"), "not UTF-8"),
        (METADATA_1 + struct.pack(">i", MAX_ITEMS + 1) + bytes(2 * MAX_ITEMS + 2), "more than 65536 items"),
        (METADATA_9 + b"\xff" * 10_000, "31 bits"),
        (METADATA_9 + b"\x02\x81\x80\x04" + bytes(70_000), "a string of 65536 bytes"),
        (METADATA_9 + b"\x7f" + b"\x01\x01\x00\x00" * 126 + bytes(4), f"more than {MAX_TAGS} tagged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_library_would_take_on_trust_is_refused(codec, data, reason):
    with pytest.raises(Hangup, match=reason):
        codec.decode(memoryview(data))


def test_unknown_tagged_fields_are_skipped(codec):
    header = struct.pack(">hhih", 3, 9, 1, -1) + b"\x01\x05\x02ab"
    request = codec.decode(memoryview(header + b"\x02\x02t\x01\x07\x01x" + b"\x01\x00\x00\x00"))
    assert ([topic.name for topic in request.body.topics], request.body.allow_auto_topic_creation) == (["t"], True)


@pytest.mark.parametrize("version", range(APIS[1].oldest, APIS[1].newest + 1))
def test_a_fetch_reply_has_the_librarys_bytes_and_copies_no_batch(codec, version):
    records = b"batches"
    partitions = [
        Struct(partition_index=3, error_code=0, high_watermark=9, log_start_offset=2, records=records),
        Struct(partition_index=4, error_code=6, high_watermark=-1, log_start_offset=-1, records=b""),
    ]
    reply = Struct(error_code=70, responses=[Struct(topic="tópic", partitions=partitions)])
    pieces = codec.encode(Request(1, version, 77, ""), reply)
    assert any(piece is records for piece in pieces)
    for partition in partitions:
        partition.last_stable_offset, partition.preferred_read_replica = partition.high_watermark, -1
        partition.aborted_transactions = []
    expected = MESSAGES["FetchResponse"](version=version, **vars(reply))
    expected.with_header(77)
    assert b"".join(pieces) == expected.encode(header=True, framed=True)


def test_requests_come_out_whole_however_the_bytes_are_cut():
    rng = random.Random(2)
    sent = [METADATA_1 + rng.randbytes(rng.choice([0, 5, 3000, 20_000])) for _ in range(50)]
    stream = b"".join(struct.pack(">i", len(request)) + request for request in sent)
    inbox, taken, at = Inbox(max_request_bytes), [], 0
    while at < len(stream):
        inbox.add(stream[at : (at := at + rng.choice([1, 3, 7, 5000, 50_000]))])
        while not inbox.is_starved:
            taken += filter(None, [inbox.take()])
    assert (taken, inbox.size) == (sent, 0)


def test_a_request_that_comes_byte_by_byte_holds_little_more_than_what_came():
    inbox = Inbox(max_request_bytes)
    tracemalloc.start()
    try:
        inbox.add(struct.pack(">ihh", 100 * 2**20, 0, 8))
        for _ in range(20_000):
            inbox.add(b"x")
            assert inbox.take() is None
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (b"\x16\x03\x01\x02\x00\x01\x00\x01", "speaks TLS"),
        (b"GET / HTTP/1.1", "speaks HTTP,"),
        (b"PRI * HTTP/2.0", "gRPC"),
        (struct.pack(">ihh", 20, 17, 1), "SASL"),
        (struct.pack(">ihh", -1, 3, 1), "claims -1 bytes"),
        (struct.pack(">ihh", 2**24 + 1, 3, 1), "the limit is"),
        (struct.pack(">ihh", 20, 3, 10), "version 10 of Metadata"),
        (struct.pack(">ihh", 20, 18, -1), "version -1 of ApiVersions"),
        (struct.pack(">ihh", 20, 26, 0), "API key 26"),
    ],
)
def test_the_first_eight_bytes_are_enough_to_say_what_is_wrong(head, reason):
    inbox = Inbox(max_request_bytes)
    inbox.add(head[:8])
    with pytest.raises(Hangup, match=reason):
        inbox.take()


@pytest.mark.parametrize("code", [code for code in Code if code.retriable])
def test_a_fault_that_passes_is_one_that_kafka_clients_retry(code):
    assert for_code(error_of(Fault(code, "")))().retriable
    assert group_error(Fault(code, "")) in (14, 15, 16)
