"""Batch bytes, against known vectors and against kafka-python."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.partitioner.default import murmur2 as their_murmur2
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from skidway.wire.batch import crc32c, iter_batches, seal_batch, stamp
from skidway.wire.compression import Codec
from skidway.wire.errors import Code, Fault
from skidway.wire.partitioner import partition_for_key, pure_murmur2
from skidway.wire.records import Decoder, decode_records, encode_record, record_parts
from skidway.wire.validation import validate_batch
from tests.records import encode_values

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

# Lengths on both sides of each step in a varint's size.
blobs = st.none() | st.binary(max_size=8) | st.sampled_from([63, 64, 8191, 8192, 40_000]).map(lambda n: b"\xff" * n)
headers = st.lists(st.tuples(st.text(max_size=3), blobs), max_size=3).map(tuple)
rows = st.lists(st.tuples(st.integers(0, 2**45), blobs, blobs, headers), min_size=1, max_size=5)


def ours(rows, codec=Codec.NONE):
    base = rows[0][0]
    body = b"".join(encode_record(n, time - base, *rest) for n, (time, *rest) in enumerate(rows))
    latest = max(row[0] for row in rows)
    return seal_batch(body, len(rows), base, latest, codec=codec, producer_id=7, producer_epoch=1, base_sequence=9)


def theirs(rows, codec=Codec.NONE):
    builder = DefaultRecordBatchBuilder(2, codec, False, 7, 1, 9, 1 << 30)
    for n, (time, key, value, pairs) in enumerate(rows):
        builder.append(n, time, key, value, list(pairs))
    return bytes(builder.build())


def test_known_vectors():
    assert crc32c(b"123456789") == 0xE3069283
    assert seal_batch(encode_record(0, 0, b"k", b"v"), 1, 1000, 1000) == bytes.fromhex(
        "0000000000000000 0000003a 00000000 02 716a6189 0000 00000000 00000000000003e8 00000000000003e8"
        "ffffffffffffffff ffff ffffffff 00000001 10000000026b027600"
    )


@seeded
@given(rows)
def test_our_bytes_are_those_of_an_independent_encoder(rows):
    assert ours(rows) == theirs(rows)


@seeded
@given(rows, st.sampled_from([Codec.NONE, Codec.GZIP, Codec.LZ4, Codec.ZSTD]))
def test_each_side_reads_what_the_other_wrote(rows, codec):
    batch = DefaultRecordBatch(ours(rows, codec))
    assert batch.validate_crc()
    assert [(r.timestamp, r.key, r.value, tuple(r.headers)) for r in batch] == rows
    data = theirs(rows, codec)
    assert validate_batch(data, max_bytes=1 << 30, needs_key=False, now_ms=2**45)[0] == data
    assert decode_records(data, "t", 3) == [("t", 3, n, *row) for n, row in enumerate(rows)]


def test_many_batches_are_decoded_from_an_offset():
    values = [b"%d" % n for n in range(10_000)]
    batch = seal_batch(encode_values(values), len(values), 5, 5)
    validate_batch(batch, max_bytes=1 << 20, needs_key=False, now_ms=5)
    data = stamp(batch, 100, 1) + stamp(batch, 10_100, 2)
    assert [(at, header.next_offset) for at, header in iter_batches(data)] == [(0, 10_100), (len(batch), 20_100)]
    records = decode_records(data, from_offset=10_099)
    assert [(r.offset, r.value) for r in records] == list(enumerate([b"9999", *values], 10_099))


def test_a_damaged_or_cut_batch_is_not_decoded():
    batch = ours([(1, b"k", b"v", ())])
    cut = [batch[:size] for size in range(1, len(batch))]
    flipped = [batch[:at] + bytes([batch[at] ^ 1]) + batch[at + 1 :] for at in range(16, len(batch))]
    for data in cut + flipped:
        with pytest.raises(Fault) as raised:
            decode_records(data)
        assert raised.value.code == Code.CORRUPT_BATCH


@pytest.mark.parametrize(
    ("key", "signed", "partition"),
    [
        (b"21", -973932308, 0),
        (b"foobar", -790332482, 6),
        (b"a-little-bit-long-string", -985981536, 8),
        (b"a-little-bit-longer-string", -1486304829, 11),
        (b"lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8", -58897971, 5),
        (b"abc", 479470107, 3),
        (b"kafka", -798503068, 4),
        (b"", 275646681, 9),
    ],
)
def test_keys_hash_as_they_do_in_java(key, signed, partition):
    assert pure_murmur2(key) == signed % 2**32
    assert partition_for_key(key, 12) == partition


@seeded
@given(st.binary(max_size=40))
def test_both_hashes_match_an_independent_one(key):
    assert pure_murmur2(key) == their_murmur2(key)


@pytest.mark.parametrize("edge", [64, 8192, 2**20, 2**27])
def test_deltas_on_both_sides_of_a_varint_step_are_measured_and_encoded_rightly(edge):
    deltas = range(edge - 2, edge + 2)
    singly = [encode_record(delta, edge, b"k", b"v") for delta in deltas]
    assert [record_parts(delta, edge, b"k", b"v", ())[0] for delta in deltas] == [len(record) for record in singly]
    batch = seal_batch(b"".join(singly), 4, 0, edge)
    assert [(r.offset, r.timestamp_ms) for r in decode_records(batch)] == [(delta, edge) for delta in deltas]


@pytest.mark.parametrize("codec", [Codec.NONE, Codec.LZ4])
@pytest.mark.parametrize("limit", [1, 7, 10, 11])
def test_decoding_a_few_at_a_time_gives_the_same_records(codec, limit):
    batch = seal_batch(encode_values([b"%d" % n for n in range(10)]), 10, 5, 5, codec=codec)
    decoder, taken = Decoder(stamp(batch, 0, 1) + stamp(batch, 10, 1) + stamp(batch, 20, 1), "t", 0, 3), []
    while records := decoder.take(limit):
        assert len(records) == min(limit, 27 - len(taken))
        taken += records
    assert [(record.offset, record.value) for record in taken] == [(n, b"%d" % (n % 10)) for n in range(3, 30)]


def test_a_record_that_runs_into_the_next_batch_is_refused():
    cut = seal_batch(encode_record(0, 0, None, b"value")[:-1], 1, 5, 5)  # The next batch begins with the missing zero.
    with pytest.raises(Fault, match="malformed records"):
        Decoder(cut + cut, "t", 0, 0).take(1)
