"""`Admin.search`, and the call behind it."""

import asyncio
from datetime import UTC, datetime

import grpc
import pytest

from skidway.client import AsyncAdmin, InvalidArgumentError, Producer, Record, SkidwayError, UnknownTopicError
from skidway.v1 import search_pb2, search_pb2_grpc

BEGAN = 1_700_000_000


@pytest.fixture(scope="module")
def orders(address, admin):
    """Order N is in partition N % 3, and was made N seconds after BEGAN."""
    admin.create_topic("searched", partitions=4, config={"retention.ms": -1})
    with Producer(address, compression="zstd") as producer:
        for n in range(300):
            fields = {"key": f"c{n % 10}", "headers": [("mod", str(n % 7).encode())], "partition": n % 3}
            producer.send("searched", f"Order {n}.", timestamp_ms=(BEGAN + n) * 1000, **fields)
    return "searched"


def at(seconds):
    return datetime.fromtimestamp(BEGAN + seconds, UTC)


def numbers(records):
    return [int(record.value[6:-1]) for record in records]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"key": "c3", "headers": {"mod": "0"}}, [63, 273, 133, 203]),
        ({"contains": "order 17.", "ignore_case": True}, [17]),
        ({"contains": "order"}, []),
        ({"start": at(100), "until": at(104)}, [102, 100, 103, 101]),
        ({"start": 98, "until": 99, "partitions": [2, 0]}, [294, 296]),
        ({"start": at(1000)}, []),
        ({"last": 2}, [294, 297, 295, 298, 296, 299]),
        ({"last": 1, "key": b"c0", "until": at(100)}, [90, 70, 80]),
        ({"last": 0}, []),
        ({"last": 1000, "contains": " 5."}, [5]),
    ],
)
def test_a_search_gives_the_matches_of_each_partition_in_order(admin, orders, options, wanted):
    assert numbers(admin.search(orders, **options)) == wanted


def test_a_search_gives_whole_records_to_asyncio_too(address, orders):
    async def search():
        async with AsyncAdmin(address) as admin:
            return [record async for record in admin.search(orders, contains=" 4.")]

    assert asyncio.run(search()) == [Record(orders, 1, 1, (BEGAN + 4) * 1000, b"c4", b"Order 4.", (("mod", b"4"),))]


@pytest.mark.parametrize("backward", [False, True])
def test_a_merge_is_in_order_of_time_across_its_steps(address, orders, backward):
    request = search_pb2.SearchRequest(topic=orders, contains=b"1", merge=True, backward=backward, max_records=7)
    found, searched = [], 0
    with grpc.insecure_channel(address) as channel:
        while True:
            reply = search_pb2_grpc.SearchServiceStub(channel).Search(request, timeout=30)
            found += numbers(each.record for each in reply.records)
            searched += reply.searched_offsets
            assert searched + reply.remaining_offsets == 300
            if reply.done:
                break
            del request.ranges[:]
            request.ranges.extend(reply.ranges)
    assert found == sorted((n for n in range(300) if "1" in str(n)), reverse=backward)


def test_a_mistake_is_named(admin, orders):
    with pytest.raises(InvalidArgumentError, match="key must be bytes or a string"):
        admin.search(orders, key=5)
    with pytest.raises(UnknownTopicError):
        list(admin.search("absent"))
    with pytest.raises(SkidwayError, match="no partition 4"):
        list(admin.search(orders, partitions=[4]))
    with pytest.raises(SkidwayError, match="at most 4096"):
        list(admin.search(orders, contains="x" * 5000))
