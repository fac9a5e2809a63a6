"""The kernel and the Python code compact the same bytes alike, and the compiled key map keeps its limits."""

import asyncio
from collections import Counter
from unittest import mock

import pytest

from skidway.broker.storage import _kernel, key_map
from skidway.broker.storage.compaction import Compaction
from skidway.broker.storage.record_filter import RecordFilter, Tombstones
from skidway.broker.storage.scan import Batch
from skidway.wire.batch import DELETE_HORIZON, HEADER_BYTES, assemble, read_header
from tests.kernel.cases import NOW, batch, in_python, randoms
from tests.unit.storage import rig


def result_of(steps):
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return stop.value


def placed(data, base_offset, attributes=0):
    header = read_header(data)
    data = assemble(header._replace(base_offset=base_offset, attributes=attributes), data[HEADER_BYTES:])
    return Batch(0, read_header(data), data)


def compacted(batches, from_offset=0, keep_tombstones_from=None):
    record_filter, tombstones = RecordFilter(NOW, NOW, 1000, keep_tombstones_from), Tombstones()
    try:
        full = (result_of(record_filter.map_keys(each, from_offset)) for each in batches)
        record_filter.mapped_below = next((offset for offset in full if offset is not None), 2**40)
        kept = [result_of(record_filter.apply(each, tombstones)) for each in batches]
    except Exception as error:  # A log holds only checked batches, so bad bytes have no error of their own here.
        return type(error), str(error)
    return kept, tombstones, record_filter.mapped_below


def test_filtering():
    seen = Counter()
    for rng in randoms(share=10):
        choices = [batch(rng, stored=True) for _ in range(2)]
        batches = [placed(rng.choice(choices), 2000 * n, rng.choice([0, DELETE_HORIZON])) for n in range(3)]
        options = rng.choice([0, 0, 2003]), rng.choice([None, 0, 4002])
        with mock.patch.object(key_map, "MAX_KEYS", rng.choice([1, 5, 1000])):
            with in_python(key_map):
                expected = compacted(batches, *options)
            assert compacted(batches, *options) == expected, rng.label
        seen[isinstance(expected[0], list) and expected[0] != [each.data for each in batches]] += 1
    assert min(seen[True], seen[False]) > seen.total() / 20


@pytest.mark.parametrize("key_bytes", [8, 63, 64])
def test_batches_so_large_that_other_threads_run_meanwhile(key_bytes):
    records = [(b"%0*d" % (key_bytes, n % 5000), bytes(700) if n % 997 else None) for n in range(9000)]
    batches = [placed(rig.batch(*records), 0)]
    with in_python(key_map):
        expected = compacted(batches)
    assert read_header(expected[0][0]).count == 5000
    assert compacted(batches) == expected


def test_keys_with_the_same_hash_stay_apart():
    """About 30 pairs of so many keys share all 32 bits of their hash."""
    keys = [b"%06d" % number for number in range(500_000)]
    newest = _kernel.KeyMap(len(keys), key_map.MAX_ENTRY_BYTES, key_map.digest)
    assert all(newest.put(key, offset) for offset, key in enumerate(keys))
    assert [newest.get(key) for key in keys] == list(range(len(keys)))


def test_a_key_is_not_taken_for_the_long_key_whose_digest_it_is():
    batches = [placed(rig.batch((bytes(100), b"1"), (key_map.digest(bytes(100)), b"2"), (b"last", b"3")), 0)]
    assert compacted(batches)[0] == [batches[0].data]


def test_a_map_that_is_out_of_bytes_takes_no_new_key_and_still_updates_the_others():
    newest = _kernel.KeyMap(1000, 1000, key_map.digest)
    assert [newest.put(b"%011d" % number, number) for number in range(60)] == [True] * 50 + [False] * 10
    assert newest.put(b"%011d" % 7, 99)
    assert (newest.get(b"%011d" % 7), newest.get(b"%011d" % 50), newest.size_bytes) == (99, -1, 1000 + 128 * 8)


def test_ten_times_the_keys_take_ten_times_the_work():
    def work_for(keys):
        loop = asyncio.new_event_loop()
        table = rig.Rig(loop, cleanup_policy="compact", segment_ms=1000)
        batches = [rig.batch(*((b"%06d" % n, b"") for n in range(at, at + 1000))) for at in range(0, keys, 1000)]
        for data in batches * 2:
            table.log.append_as_leader(data, read_header(data), 1, table.now)
        table.log.high_watermark = table.log.end_offset
        work, step = [], Compaction.step

        async def counted(job):
            work.append(await step(job))
            return work[-1]

        with mock.patch.object(Compaction, "step", counted):
            for _ in range(30):
                table.maintain(1000)
        assert sum(header.count for header in table.headers()) == keys
        loop.close()
        return sum(work)

    assert work_for(400_000) <= 11 * work_for(40_000)
