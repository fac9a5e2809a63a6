"""Cutting bytes into requests, and the error codes that clients retry on."""

import random
import struct
import tracemalloc

import pytest
from kafka.errors import for_code

from skidway.broker.kafka_api.apis import max_request_bytes
from skidway.broker.kafka_api.coordinators import group_error
from skidway.broker.kafka_api.errors import error_of
from skidway.broker.kafka_api.framing import Hangup, Inbox
from skidway.wire.errors import Code, Fault

METADATA_1 = struct.pack(">hhih", 3, 1, 1, -1)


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
        (struct.pack(">ihh", 20, 3, 14), "version 14 of Metadata"),
        (struct.pack(">ihh", 20, 18, -1), "version -1 of ApiVersions"),
        (struct.pack(">ihh", 20, 52, 0), "API key 52"),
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
