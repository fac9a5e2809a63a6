"""What a broker refuses to store."""

import random

import pytest

from skidway.wire import validation
from skidway.wire.batch import HEADER_BYTES, MAX_DECOMPRESSED_BYTES, assemble, read_header, seal_batch
from skidway.wire.compression import Codec, compress
from skidway.wire.errors import Code, Fault
from skidway.wire.records import decode_records, encode_record

NOW = 1_700_000_000_000
BODY = encode_record(0, 0, b"k", b"v", [("name", b"x"), ("", None)]) + encode_record(1, 300, b"", b"v" * 70)
GOOD = seal_batch(BODY, 2, NOW, NOW + 300)


def validate(batch, max_bytes=1 << 20, needs_key=False):
    return validation.validate_batch(batch, max_bytes=max_bytes, needs_key=needs_key, now_ms=NOW)


def changed(body=BODY, **fields):
    return assemble(read_header(GOOD)._replace(**fields), body)


def single(body):
    return seal_batch(body, 1, NOW, NOW)


REFUSALS = {
    "empty": (b"", Code.CORRUPT_BATCH),
    "cut short": (GOOD[:-1], Code.CORRUPT_BATCH),
    "bad checksum": (GOOD[:-2] + b"!\x00", Code.CORRUPT_BATCH),
    "unknown codec": (changed(attributes=5), Code.CORRUPT_BATCH),
    "not compressed as claimed": (changed(attributes=1), Code.CORRUPT_BATCH),
    "old format": (GOOD[:16] + b"\x01" + GOOD[17:], Code.INVALID_RECORD),
    "two batches": (GOOD + GOOD, Code.INVALID_RECORD),
    "base offset": (changed(base_offset=5), Code.INVALID_RECORD),
    "no records": (changed(b"", count=0, last_offset_delta=-1), Code.INVALID_RECORD),
    "count and delta differ": (changed(last_offset_delta=5), Code.INVALID_RECORD),
    "count too high": (changed(count=3, last_offset_delta=2), Code.INVALID_RECORD),
    "count too low": (changed(count=1, last_offset_delta=0), Code.INVALID_RECORD),
    "too many records": (changed(count=2**31 - 1, last_offset_delta=2**31 - 2), Code.RECORD_TOO_LARGE),
    **{f"attribute bit {bit}": (changed(attributes=1 << bit), Code.INVALID_RECORD) for bit in (3, 5, 6, 7)},
    "no sequence": (changed(producer_id=7, producer_epoch=0), Code.INVALID_RECORD),
    "offset delta": (single(encode_record(1, 0, None, b"v")), Code.INVALID_RECORD),
    "header name": (single(encode_record(0, 0, None, None, [("n", None)]).replace(b"n", b"\xff")), Code.INVALID_RECORD),
    "too many headers": (single(encode_record(0, 0, None, None, [("", None)] * 1025)), Code.INVALID_RECORD),
    "endless number": (single(b"\xff" * 100), Code.INVALID_RECORD),
    "future": (single(encode_record(0, 3_600_001, None, b"v")), Code.INVALID_TIMESTAMP),
    "negative time": (single(encode_record(0, -NOW - 2, None, b"v")), Code.INVALID_TIMESTAMP),
}


@pytest.mark.parametrize(("batch", "code"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_batch_is_refused(batch, code):
    with pytest.raises(Fault) as raised:
        validate(batch)
    assert raised.value.code == code


def test_one_byte_over_the_limit_is_refused_with_both_sizes():
    assert validate(GOOD, max_bytes=len(GOOD)) == (GOOD, read_header(GOOD))
    with pytest.raises(Fault, match=f"{len(GOOD)} bytes and the limit is {len(GOOD) - 1}"):
        validate(GOOD, max_bytes=len(GOOD) - 1)


def test_a_batch_that_expands_too_far_is_refused():
    with pytest.raises(Fault, match="expands"):
        validate(changed(compress(Codec.ZSTD, bytes(MAX_DECOMPRESSED_BYTES + 1)), attributes=Codec.ZSTD))


def test_a_compacted_topic_takes_an_empty_key_but_not_a_null_one():
    validate(GOOD, needs_key=True)
    with pytest.raises(Fault, match="no key"):
        validate(single(encode_record(0, 0, None, b"v")), needs_key=True)


@pytest.mark.parametrize("claimed", [-1, NOW, 2**62])
def test_a_wrong_max_timestamp_is_corrected(claimed):
    assert validate(changed(max_timestamp=claimed)) == (GOOD, read_header(GOOD))


@pytest.mark.parametrize("codec", list(Codec))
def test_a_mangled_batch_with_a_valid_checksum_is_refused_or_readable(codec):
    rng, accepted = random.Random(codec), 0
    original = seal_batch(BODY, 2, NOW, NOW, codec=codec)
    for attempt in range(1500):
        mangle_compressed = attempt % 2
        data = bytearray(original[HEADER_BYTES:] if mangle_compressed else BODY)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(40 if rng.random() < 0.8 and len(data) > 40 else len(data))
            data[at : at + rng.choice([0, 1, 1, 1])] = bytes([rng.choice([0, 1, 2, 3, 128, 255, rng.randrange(256)])])
        try:
            batch, header = validate(
                changed(bytes(data) if mangle_compressed else compress(codec, bytes(data)), attributes=codec)
            )
        except Fault:
            continue
        accepted += 1
        records = decode_records(batch)
        assert [record.offset for record in records] == [0, 1]
        assert max(record.timestamp_ms for record in records) == header.max_timestamp
    assert 50 < accepted < 1400


@pytest.mark.parametrize(("count", "headers"), [(30_000, 0), (40, 1000)])
def test_a_long_batch_is_checked_in_bounded_steps_that_miss_nothing(count, headers, monkeypatch):
    monkeypatch.setattr(validation, "COMPILED", False)

    def batch(last_key):
        stamps = [900 if n == count // 2 else n % 7 for n in range(count)]
        keys = [b""] * (count - 1) + [last_key]
        body = b"".join(encode_record(n, stamps[n], keys[n], None, [("", None)] * headers) for n in range(count))
        return seal_batch(body, count, NOW, NOW)

    steps, checking = [], validation.Validation(batch(b""), 1 << 20, True, NOW)
    while (validated := checking.advance()) is None:
        steps.append(checking.steps)
    assert sum(steps) + checking.steps == count * (1 + headers)
    assert max(steps) < 7000
    assert validated[1].max_timestamp == read_header(validated[0]).max_timestamp == NOW + 900
    with pytest.raises(Fault, match=f"record {count - 1} has no key"):
        validate(batch(None), needs_key=True)
