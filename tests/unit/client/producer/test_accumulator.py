import random
import tracemalloc

import pytest

from skidway.client import Delivery, InvalidRecordError
from skidway.client._producer.accumulator import Accumulator, NoRoom, TopicBuffer
from skidway.client._producer.delivery import BulkDelivery
from skidway.client._producer.rows import Rows
from skidway.client._producer.settings import checked_settings
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import read_header
from skidway.wire.compression import Codec
from skidway.wire.records import decode_records
from skidway.wire.validation import validate_batch


def new_buffer(batch_bytes=100_000, buffer_bytes=1 << 30, partitions=3, compacted=False):
    settings = checked_settings("127.0.0.1:1", "all", 0, batch_bytes, None, None, 30, buffer_bytes, None)
    metadata = pb.TopicMetadata(name="t", max_message_bytes=1 << 20, partitions=[{}] * partitions, compacted=compacted)
    return Accumulator(settings, Delivery), TopicBuffer(metadata)


def append_all(accumulator, buffer, partitions, keys, values):
    placements, at = [], 0
    while at < len(values):
        at = accumulator.append_many(buffer, partitions, Rows(keys, values), at, placements)
    return BulkDelivery(placements)


@pytest.mark.parametrize("batch_bytes", [1, 300, 20_000, 1 << 20])
def test_each_receipt_names_its_own_record_however_sends_are_mixed(batch_bytes):
    rng, (accumulator, buffer) = random.Random(batch_bytes), new_buffer(batch_bytes)
    sent, deliveries = [], []
    for _ in range(30):
        count = rng.choice([1, 1, 5, 700])
        keys, values = ([rng.choice([None, rng.randbytes(rng.randrange(70))]) for _ in range(count)] for _ in "kv")
        partitions = [rng.randrange(3) for _ in values]
        sent += zip(partitions, keys, values, strict=True)
        if count == 1:
            deliveries.append(accumulator.append(buffer, keys[0], values[0], (), partitions[0], None))
        else:
            deliveries.append(append_all(accumulator, buffer, partitions, keys, values))

    logs = {partition: [] for partition in range(3)}
    for batch in accumulator.take_new():
        accumulator.close_batch(batch)
        data = b"".join(batch.seal(Codec.NONE))
        assert len(data) <= batch_bytes or batch.count == 1
        validate_batch(data, max_bytes=1 << 20, needs_key=False, now_ms=1 << 50)
        batch.resolve(len(logs[batch.partition]), None)
        logs[batch.partition] += [(batch.partition, record.key, record.value) for record in decode_records(data)]
        accumulator.release(batch)

    receipts = [r for d in deliveries for r in (d.result() if isinstance(d, BulkDelivery) else [d.result()])]
    assert [logs[partition][offset] for partition, offset in receipts] == sent
    assert logs == {partition: [record for record in sent if record[0] == partition] for partition in logs}
    assert accumulator.used == 0


def test_the_short_cut_places_records_as_the_long_way_does():
    (accumulator, buffer), keys = new_buffer(batch_bytes=200), [b"key-%d" % number for number in range(50)]
    accumulator.topics["t"] = buffer

    def send(key):
        handle = accumulator.add_if_usual("t", key, b"v") or accumulator.append(buffer, key, b"v", (), None, None)
        return handle._batch.partition

    assert list(map(send, keys)) == [
        accumulator.append(buffer, key, b"v", (), None, None)._batch.partition for key in keys
    ]
    turns = [send(None) for _ in range(60)]
    assert turns == [(turns[0] + number) % 3 for number in range(60)]
    unusual = [
        ("other", None, b"v"),
        (b"t", None, b"v"),
        ("t", 1, b"v"),
        ("t", None, "\ud800"),
        ("t", None, bytearray(1)),
    ]
    assert [accumulator.add_if_usual(*call) for call in unusual] == [None] * 5
    assert sum(batch.count for batch in accumulator.take_new()) == 160


def test_a_batch_gets_a_new_producer_and_keeps_its_records():
    accumulator, buffer = new_buffer()
    batch = accumulator.append(buffer, b"k", b"v" * 1000, (), 0, None)._batch
    batch.identity = (7, 0, 5)
    first, again = (b"".join(batch.seal(Codec.ZSTD)) for _ in range(2))
    batch.identity = (8, 2, 0)
    renamed = b"".join(batch.seal(Codec.ZSTD))
    assert first == again and len(first) < 200
    assert read_header(renamed) == read_header(first)._replace(producer_id=8, producer_epoch=2, base_sequence=0)
    assert decode_records(renamed) == decode_records(first)


def test_small_records_are_not_kept_as_an_object_each():
    accumulator, buffer = new_buffer()
    tracemalloc.start()
    try:
        append_all(accumulator, buffer, [0] * 10_000, None, [b"v"] * 10_000)
        assert tracemalloc.get_traced_memory()[0] < 2 * accumulator.used
    finally:
        tracemalloc.stop()


def test_many_records_stop_at_a_full_buffer():
    (accumulator, buffer), placements = new_buffer(buffer_bytes=1000), []
    with pytest.raises(NoRoom):
        at = 0
        while True:
            at = accumulator.append_many(buffer, [0] * 100, Rows(None, [bytes(93)] * 100), at, placements)
    assert (sum(len(placement.batches) for placement in placements), accumulator.used) == (9, 9 * 102)


def test_many_records_stop_at_one_without_a_key_for_a_compacted_topic():
    (accumulator, buffer), keys, values = new_buffer(compacted=True), [b"a", b"b", None, b"c"], [b"v"] * 4
    assert [accumulator.append_many(buffer, [0] * 4, Rows(keys, values), at, []) for at in (0, 1)] == [1, 2]
    with pytest.raises(InvalidRecordError, match="needs a key"):
        accumulator.append_many(buffer, [0] * 4, Rows(keys, values), 2, [])
