"""The kernel and the Python code read the same bytes alike, and refuse the same with the same words."""

import ctypes
import gc
import itertools
import pickle
import sys
from collections import Counter

import pytest

from skidway.wire import _kernel, records, validation
from skidway.wire.batch import HEADER_BYTES, seal_batch
from skidway.wire.columns import columns_of_records, columns_of_runs
from skidway.wire.partitioner import pure_murmur2
from skidway.wire.records import Decoder, Record, Run, decode_records, encode_record
from skidway.wire.varint import encode_varint
from tests.kernel.cases import NOW, batch, in_python, outcome, randoms


def test_validation():
    seen = Counter()
    for rng in randoms():
        data = batch(rng, stored=False)
        options = {"max_bytes": 1 << 20, "needs_key": rng.random() < 0.1, "now_ms": NOW}
        with in_python(validation):
            expected = outcome(validation.validate_batch, data, **options)
        assert outcome(validation.validate_batch, data, **options) == expected, rng.label
        seen[isinstance(expected[0], bytes)] += 1
    assert min(seen[True], seen[False]) > seen.total() / 5


def test_validation_reads_nothing_past_a_buffer_that_is_cut_anywhere():
    """Unlike bytes, these buffers have no spare byte at their end, so `make fuzz` notices the smallest step past it."""
    for rng in randoms(share=20):
        body = batch(rng, stored=False)[HEADER_BYTES:]
        for size in range(17, min(len(body), 400)):
            exact = (ctypes.c_char * size).from_buffer_copy(body)
            assert _kernel.validate(exact, 0, 0, 100, False, 1024, 10**6)[0] <= size


def test_decoding():
    seen = Counter()
    for rng in randoms():
        data, start, step = batch(rng, stored=True) * 2, rng.choice([0, 1003]), rng.choice([1, 3, 100])

        def in_steps(data=data, start=start, step=step):
            decoder = Decoder(data, "t", 3, start)
            return [record for taken in iter(lambda: decoder.take(step), []) for record in taken]

        with in_python(records):
            expected = outcome(in_steps)
        assert outcome(in_steps) == expected, rng.label
        seen[isinstance(expected, list)] += 1
    assert min(seen[True], seen[False]) > seen.total() / 10


def test_runs_hold_what_decoding_gives():
    seen = Counter()
    for rng in randoms():
        data, start, end = batch(rng, stored=True), rng.choice([0, 1003]), rng.choice([1075, sys.maxsize])
        with in_python(records):
            expected = outcome(decode_records, data, "größe", 3, start)
        decoder, step = Decoder(data, "größe", 3, start), rng.choice([1, 3, 100])
        parts = outcome(list, iter(lambda: decoder.take_part(step, end), None))  # noqa: B023
        if not isinstance(expected, list):
            assert parts[0] == expected[0], rng.label
            continue
        taken = [record for part in parts for record in (part.records() if isinstance(part, Run) else part)]
        assert taken == expected, rng.label
        runs = [part for part in parts if isinstance(part, Run)]
        held = [record for run in runs for record in run.records()]
        assert all(start <= record.offset < end for record in held), rng.label
        assert [run.last_offset for run in runs] == [run.records()[run.length - 1].offset for run in runs]
        assert _kernel.keys_or_values(runs, True) == [record.key for record in held]
        assert _kernel.keys_or_values(runs, False) == [record.value for record in held]
        assert columns_of_runs(runs) == columns_of_records(held), rng.label
        seen.update(in_runs=len(held), decoded=len(taken) - len(held))
    assert seen["in_runs"] > seen["decoded"] > 0


def test_header_names_are_judged_as_python_judges_text():
    edges = [0x00, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    tails = [bytes(tail) for size in range(4) for tail in itertools.product(edges, repeat=size)]
    for name in (bytes([first]) + tail for first in range(0x7F, 0x100) for tail in tails):
        record = b"\x00\x00\x00\x01\x01\x02" + encode_varint(len(name)) + name + b"\x01"
        is_text = name.decode(errors="ignore").encode() == name
        assert _kernel.validate(encode_varint(len(record)) + record, 0, 0, 1, False, 1, 9)[1] == is_text, name


def test_the_hash():
    for rng in randoms():
        key = rng.randbytes(rng.randrange(40))
        assert _kernel.murmur2(key) == pure_murmur2(key)


def test_a_decoded_record_is_an_ordinary_tuple():
    (made,) = decode_records(seal_batch(encode_record(0, 0, b"k", b"v", [("h", None)]), 1, NOW, NOW), "t", 1)
    built = Record("t", 1, 0, NOW, b"k", b"v", (("h", None),))
    gc.collect()
    assert (type(made), made, hash(made), pickle.loads(pickle.dumps(made))) == (Record, built, hash(built), built)


@pytest.mark.skipif(not sys.getallocatedblocks(), reason="blocks are not counted with PYTHONMALLOC=malloc")
def test_nothing_is_leaked():
    data = seal_batch(b"".join(encode_record(n, n, b"k", b"value", [("h", b"hh")]) for n in range(50)), 50, NOW, NOW)

    def work():
        run = Decoder(data, "t", 0, 0).take_part(100, 100)
        return run.records(), columns_of_runs([run]), _kernel.keys_or_values([run], False)

    work()
    blocks, references = sys.getallocatedblocks(), sys.getrefcount(data)
    for _ in range(1000):
        work()
    assert sys.getallocatedblocks() - blocks < 500
    assert sys.getrefcount(data) == references


def test_a_large_batch_is_checked_in_bounded_steps():
    body = b"".join(encode_record(n, n % 9, None, b"12345") for n in range(300_000))
    checking = validation.Validation(seal_batch(body, 300_000, NOW, NOW), 1 << 30, False, NOW)
    assert checking.advance() is None
    assert checking.advance()[1].max_timestamp == NOW + 8


@pytest.mark.parametrize(("start", "stop"), [(-1, 4), (5, 4), (0, 9)])
def test_a_place_outside_the_bytes_is_refused(start, stop):
    run = Run("t", 0, bytes(8), start, stop, 1, 0, 0, 0, False)
    for read in (run.records, lambda: columns_of_runs([run]), lambda: _kernel.keys_or_values([run], True)):
        with pytest.raises(IndexError):
            read()
