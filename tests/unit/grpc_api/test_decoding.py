"""A large request that is decoded in pieces comes out as if it had been decoded whole."""

import asyncio

import pytest

from skidway.broker.front_end import decoding
from skidway.v1 import admin_pb2
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault

_UNKNOWN_GROUP = b"\xa3\x06" + b"\x08\x01" * 50 + b"\xa4\x06"
_RECORDS = pb.ProduceRequest(topic="t", records=[{"value": b"%d" % n, "headers": [{}]} for n in range(100)])


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, value in {"MAX_FIELDS": 1000, "UNCOUNTED_BYTES": 0, "_FIELDS_ON_THE_LOOP": 5, "_PIECE_FIELDS": 7}.items():
        monkeypatch.setattr(decoding, name, value)


def decode(kind, data):
    return asyncio.run(decoding.RequestDecoder(kind.DESCRIPTOR, asyncio.to_thread).decode(data))


@pytest.mark.parametrize("between", [b"", _UNKNOWN_GROUP])
def test_pieces_make_the_same_message(between):
    data = _RECORDS.SerializeToString() + between + pb.ProduceRequest(topic="later", records=[{}]).SerializeToString()
    assert decode(pb.ProduceRequest, data) == pb.ProduceRequest.FromString(data)


@pytest.mark.parametrize(
    ("kind", "data", "code"),
    [
        (pb.ProduceRequest, _RECORDS.SerializeToString()[:-1], Code.INVALID_ARGUMENT),
        (pb.ProduceRequest, _RECORDS.SerializeToString() + b"\x0a\x7fshort", Code.INVALID_ARGUMENT),
        (pb.ProduceRequest, _RECORDS.SerializeToString() * 4, Code.LIMIT_EXCEEDED),
        (
            admin_pb2.SeekGroupRequest,
            admin_pb2.SeekGroupRequest(partitions=[0] * 3000).SerializeToString(),
            Code.LIMIT_EXCEEDED,
        ),
    ],
    ids=["cut short", "a length past the end", "too many fields", "too long a packed list"],
)
def test_refusals(kind, data, code):
    with pytest.raises(Fault) as caught:
        decode(kind, data)
    assert caught.value.code is code
