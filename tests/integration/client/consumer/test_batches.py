"""`poll_batch`, and `send_many` with headers, timestamps and Arrow arrays."""

import asyncio
import random
import time

import duckdb
import polars
import pyarrow
import pytest

from skidway.client import AsyncConsumer, AsyncProducer, Consumer, InvalidRecordError, Producer, Record
from tests.integration.client.support import commits, read_all, take, write
from tests.waiting import wait_for

NOW = int(time.time() * 1000)
ROWS = {
    "values": [b"one", None, b"", "größe".encode()],
    "keys": [None, b"k", b"", b"longer than the twelve bytes that Arrow keeps inline"],
    "headers": [[("a", b"1"), ("a", None)], None, [], [("größe", b"")]],
    "timestamps_ms": [NOW - 5, NOW + 7, NOW - 10_000, NOW],
}
EXPECTED = [(v, k, tuple(h or ()), t) for v, k, h, t in zip(*ROWS.values(), strict=True)]


def rows(records):
    return [(record.value, record.key, record.headers, record.timestamp_ms) for record in records]


def next_batch(consumer, **options):
    return wait_for(lambda: consumer.poll_batch(0.2, **options), "a batch")


def in_arrow(binary=pyarrow.binary()):  # noqa: B008
    return {
        "values": pyarrow.array([b"cut off", *ROWS["values"]], binary)[1:],
        "keys": pyarrow.chunked_array([ROWS["keys"][:1], ROWS["keys"][1:]], binary),
        "headers": pyarrow.array(ROWS["headers"], pyarrow.map_(pyarrow.string(), pyarrow.binary())),
        "timestamps_ms": pyarrow.array([ms * 1000 + 999 for ms in ROWS["timestamps_ms"]], pyarrow.timestamp("us")),
    }


FORMS = {
    "lists": lambda: ROWS,
    "binary": in_arrow,
    "strings": lambda: in_arrow(pyarrow.large_string()),
    "dictionary": lambda: ROWS | {"values": pyarrow.array(ROWS["values"]).dictionary_encode()},
    "polars": lambda: (
        {name: polars.Series(column) for name, column in ROWS.items() if name != "headers"}
        | {"headers": ROWS["headers"]}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_columns_of_any_form_become_the_same_records(address, admin, name, form):
    admin.create_topic(name, partitions=1)
    with Producer(address) as producer:
        assert [receipt.offset for receipt in producer.send_many(name, **FORMS[form]()).result()] == [0, 1, 2, 3]
    assert rows(read_all(address, name)) == EXPECTED


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"values": pyarrow.array([1, 2, 3, 4])}, "binary or strings, not of int64"),
        ({"values": pyarrow.array([["a"]] * 4)}, "binary or strings, not of list"),
        ({"values": pyarrow.table({"a": ["x"] * 4})}, "binary or strings, not of struct"),
        ({"headers": [None]}, "1 sets of headers for 4 values"),
        ({"headers": [("name", b"value")] * 4}, "headers must be pairs"),
        ({"timestamps_ms": [1, 2, 3]}, "3 timestamps for 4 values"),
        ({"timestamps_ms": [1, 2, 3, -4]}, "timestamps"),
        ({"timestamps_ms": pyarrow.array([1.5] * 4)}, "timestamps"),
    ],
)
def test_a_bad_column_is_refused_before_any_record_is_taken(address, admin, name, given, cause):
    admin.create_topic(name, partitions=1)
    with Producer(address) as producer, pytest.raises(ValueError, match=cause):
        producer.send_many(name, **ROWS | given)
    assert read_all(address, name) == []


def test_a_record_dated_far_ahead_fails_alone(address, admin, name):
    admin.create_topic(name, partitions=1)
    with pytest.raises(Exception, match="1 record failed"), Producer(address) as producer:
        outcomes = producer.send_many(name, [b"a", b"b", b"c"], timestamps_ms=[None, NOW * 1000, NOW]).outcomes()
    assert [isinstance(outcome, InvalidRecordError) for outcome in outcomes] == [False, True, False]
    assert [record.value for record in read_all(address, name)] == [b"a", b"c"]


def test_a_batch_goes_into_arrow_polars_and_duckdb_and_back(address, admin, name):
    admin.create_topic(name, partitions=1)

    async def copy():
        async with AsyncProducer(address, compression="zstd") as producer, AsyncConsumer(address, [name]) as consumer:
            empty = await consumer.poll_batch(0)
            await producer.send_many(name, **in_arrow())
            batch = await consumer.poll_batch(30)
            frame = polars.DataFrame(batch)
            await producer.send_many(
                name, frame["value"], frame["key"], headers=frame["headers"], timestamps_ms=frame["timestamp_ms"]
            )
            return empty, batch

    empty, batch = asyncio.run(copy())
    stored = read_all(address, name)
    assert rows(stored) == EXPECTED * 2
    assert (len(batch), list(batch), batch.values, batch.keys) == (4, stored[:4], ROWS["values"], ROWS["keys"])
    table = pyarrow.record_batch(batch)
    table.validate(full=True)
    assert table.to_pylist() == [
        record._asdict() | {"headers": [{"key": k, "value": v} for k, v in record.headers]} for record in stored[:4]
    ]
    assert duckdb.sql('select count(value), max("offset") from batch').fetchall() == [(3, 3)]
    assert (len(empty), empty.values, pyarrow.record_batch(empty).schema) == (0, [], table.schema)
    assert polars.DataFrame(empty).columns == list(Record._fields)


def test_batches_polls_and_iteration_mix_without_a_gap_or_a_repeat(address, admin, name):
    admin.create_topic(name, partitions=3)
    for first in range(0, 9000, 3000):
        write(address, name, 3000, first)
    expected, rng, records = read_all(address, name), random.Random(1), []
    with Consumer(address, [name], group=name, start=17, to_end=True) as consumer:
        records += take(consumer, 1)
        write(address, name, 30)
        while not consumer.at_end:
            limit, way = rng.choice([1, 7, 600]), rng.choice([consumer.poll_batch, consumer.poll_batch, consumer.poll])
            taken = way(0.2, limit)
            assert len(taken) <= limit
            records += taken
    assert sorted(records, key=lambda r: r.partition) == sorted(record for record in expected if record.offset >= 17)
    assert commits(admin, name) == [3000] * 3


@pytest.mark.parametrize(("ending", "committed"), [("finish", 20), ("raise", 10), ("break", 10)])
def test_a_batch_is_committed_only_once_it_is_finished(address, admin, name, ending, committed):
    admin.create_topic(name, partitions=1)
    write(address, name, 30)
    try:
        with Consumer(address, [name], group=name) as consumer:
            next_batch(consumer, max_records=10)
            for _ in next_batch(consumer, max_records=10):
                if ending == "break":
                    break
                if ending == "raise":
                    raise KeyError
    except KeyError:
        pass
    assert commits(admin, name) == [committed]
