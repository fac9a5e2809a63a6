"""The kernel and the Python code put the same bytes in the same batches, whatever is sent."""

import sys
import threading

import pyarrow as pa
import pytest

from skidway.client._arrow import ArrowColumn
from skidway.client._connection.native import Mutex
from skidway.client._producer import _kernel, appender
from skidway.client._producer.rows import Rows
from skidway.wire.batch import seal_batch
from skidway.wire.records import decode_records, encode_record
from tests.kernel.cases import NOW, data, headers, randoms


class Topic:
    """One topic with open batches, on either build."""

    def __init__(self, build, rooms, capacity=1 << 40, compacted=False):
        self.build, self.appender, self.buffer = (
            build,
            build.Appender(capacity, build.Place, Mutex()),
            build.OpenBatches(),
        )
        self.buffer.open = [None if room is None else build.BatchBody() for room in rooms]
        self.buffer.count, self.buffer.compacted = len(rooms), compacted
        for batch, room in zip(self.buffer.open, rooms, strict=True):
            if batch is not None:
                batch.begin(encode_record(0, 0, None, b"first"), NOW, room)
        self.appender.topics["t"] = self.buffer

    def add_many(self, rows):
        partitions = self.build.choose_partitions(self.buffer, rows.keys, len(rows.values))
        batches, firsts = self.appender.add_many(self.buffer, partitions, rows, 0, NOW + 1, 2**62)
        number = self.buffer.open.index
        return partitions, list(map(number, batches)), {number(batch): first for batch, first in firsts.items()}

    def contents(self):
        batches = filter(None, self.buffer.open)
        return self.appender.used, [(b.count, b.size, b.room, b.max_timestamp, b.take_body()) for b in batches]


def both(rng):
    rooms = [rng.choice([None, 0, 500, *[1 << 20] * 12]) for _ in range(rng.choice([1, 3, 7]))]
    options = {"capacity": rng.choice([300, 1 << 30, 2**63 - 1]), "compacted": rng.random() < 0.1}
    return Topic(_kernel, rooms, **options), Topic(appender, rooms, **options)


def timestamp(rng):
    return rng.choice([0, NOW, NOW - 70, NOW + 9000, 2**40, 2**62] if rng.random() < 0.97 else [2**63 - 1])


def arrow(rng, items):
    skipped = [b"skipped"] * rng.randrange(10)
    return ArrowColumn(pa.array(skipped + items, pa.large_binary())[len(skipped) :])


def test_single_records_and_many():
    taken = 0
    for rng in randoms(share=4):
        compiled, python = both(rng)
        for _ in range(rng.randrange(8)):
            if rng.random() < 0.5:
                value = rng.randbytes(rng.choice([8191, 8192])) if rng.random() < 0.05 else data(rng)
                record, to = (timestamp(rng), data(rng), value, headers(rng)), rng.randrange(python.buffer.count)
                places = [each.appender.add(each.buffer.open[to], *record) for each in (compiled, python)]
                assert places[0] == places[1], rng.label
                continue
            length = rng.choice([0, 1, 9, 70])
            keys, values, pairs, times = (
                [make(rng) for _ in range(length)] for make in (data, data, headers, timestamp)
            )
            rows = Rows(rng.choice([keys, None]), values, rng.choice([pairs, None]), rng.choice([times, None]))
            in_arrow = rows._replace(keys=rows.keys and arrow(rng, keys), values=arrow(rng, values))
            assert compiled.add_many(rng.choice([rows, in_arrow])) == python.add_many(rows), rng.label
        taken += python.appender.used > 0
        assert compiled.contents() == python.contents(), rng.label
    assert taken > 10


def test_the_short_cut():
    """It reads the clock, so the records are compared without their timestamps."""
    for rng in randoms(share=4):
        rooms = [rng.choice([None, 0, 1 << 20, 1 << 20, 1 << 20]) for _ in range(3)]
        compacted = rng.random() < 0.2
        topics = [Topic(build, rooms, compacted=compacted) for build in (_kernel, appender)]
        for _ in range(10):
            key, value = (rng.choice([data(rng)] * 9 + ["größe", "\ud800", 7, bytearray(1)]) for _ in "kv")
            name = rng.choice(["t"] * 9 + ["other", None])
            handles = [topic.appender.add_if_usual(name, key, value) for topic in topics]
            places = [h and (t.buffer.open.index(h._batch), h._index) for h, t in zip(handles, topics, strict=True)]
            assert places[0] == places[1], rng.label
        compiled, python = (
            [
                (r.offset, r.key, r.value)
                for b in topic.contents()[1]
                for r in decode_records(seal_batch(b[4], b[0], 0, 0))
            ]
            for topic in topics
        )
        assert compiled == python, rng.label


def test_threads_that_share_a_batch_each_get_their_own_places():
    topic, places = Topic(_kernel, [1 << 30]), {}

    def send(name):
        for number in range(5000):
            value = b"%d-%d" % (name, number)
            places[value] = topic.appender.add_if_usual("t", None, value)._index

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=send, args=[name]) for name in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    records = decode_records(seal_batch(topic.buffer.open[0].take_body(), 20_001, NOW, NOW))
    assert {record.value: record.offset for record in records[1:]} == places


@pytest.mark.parametrize("offsets", [[0, 9], [-1, 2], [3, 2], [0]])
def test_an_arrow_array_with_false_offsets_is_refused(offsets):
    class Lying(list):
        def buffers(self):
            return 0, b"", pa.array(offsets, pa.int64()).buffers()[1][: 8 * len(offsets)], b"12345678"

    with pytest.raises((ValueError, IndexError), match="Arrow array"):
        Topic(_kernel, [1000]).add_many(Rows(None, Lying([None])))


def test_a_batch_whose_body_has_been_taken_takes_no_record():
    topic = Topic(_kernel, [1000])
    topic.buffer.open[0].take_body()
    topic.buffer.open[0].room = 1000
    assert topic.appender.add_if_usual("t", None, b"v") is None
