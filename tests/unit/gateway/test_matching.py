"""Which records a search takes from stored batches."""

import pytest

from skidway.broker.gateway.search import matching
from skidway.v1.search_pb2 import SearchRequest
from skidway.wire.batch import seal_batch, stamp
from skidway.wire.compression import Codec
from skidway.wire.records import encode_record

RECORDS = [
    (b"k", "Größe".encode(), [("source", b"web"), ("source", b"app")]),
    (None, b"k\xff", [("trace", None)]),
    (b"", None, []),
    (b"kk", b"source web", [("trace", b"")]),
]


def batch(records, base=0, codec=Codec.NONE):
    body = b"".join(encode_record(index, 0, *record) for index, record in enumerate(records))
    return stamp(seal_batch(body, len(records), 0, 0, codec=codec), base, 0)


def scan(batches, offsets=range(100), limit=100, **fields):
    return matching.Matcher(SearchRequest(**fields)).scan(batches, 0, offsets, limit)


@pytest.mark.parametrize("codec", [Codec.NONE, Codec.ZSTD])
@pytest.mark.parametrize(
    ("fields", "offsets"),
    [
        ({}, [0, 1, 2, 3]),
        ({"key": b"k"}, [0]),
        ({"key": b""}, [2]),
        ({"contains": b"k"}, [1]),
        ({"contains": b"\xff", "ignore_case": True}, [1]),
        ({"contains": "GRÖSSE".encode()}, []),
        ({"contains": "GRÖSSE".encode(), "ignore_case": True}, [0]),
        ({"headers": [{"name": "trace"}]}, [1, 3]),
        ({"headers": [{"name": "trace", "value": b""}]}, [3]),
        ({"headers": [{"name": "source", "value": b"app"}, {"name": "source", "value": b"web"}]}, [0]),
        ({"key": b"kk", "headers": [{"name": "source"}]}, []),
    ],
)
def test_a_record_must_meet_every_condition(fields, offsets, codec):
    assert [found.record.offset for found in scan(batch(RECORDS, codec=codec), **fields).found] == offsets


def test_text_is_found_without_regard_to_case_across_the_slices_of_a_long_value():
    for before in range(matching._FOLD_BYTES - 12, matching._FOLD_BYTES + 2):
        value = b"." * before + "ÉTÉ".encode()
        assert scan(batch([(None, value, [])]), contains="été".encode(), ignore_case=True).found


def test_a_preview_says_that_it_is_one():
    first, second, *_ = scan(batch(RECORDS), preview_bytes=8).found
    assert (first.cut, first.value_bytes, [h.value for h in first.record.headers]) == (True, 7, [b"we"])
    assert (second.cut, second.record.HasField("key")) == (False, False)


@pytest.mark.parametrize(("backward", "reached"), [(False, 2), (True, 1)])
def test_a_scan_of_batches_that_expand_greatly_stops_early_and_says_where(backward, reached):
    batches = b"".join(batch([(None, bytes(3 << 20), [])], base, Codec.ZSTD) for base in range(3))
    assert scan(batches, range(3), contains=b"x", backward=backward).reached == reached
