"""The kernel and the Python code cut the same bytes into the same chunks for a queue."""

from collections import Counter

from skidway.coordinator.queues import chunks
from skidway.coordinator.queues.chunks import MALFORMED, Reading, split_batches
from skidway.wire.batch import HEADER_BYTES, assemble, read_header
from skidway.wire.compression import Codec, compress
from skidway.wire.queue_headers import DELAY_HEADER
from tests.kernel.cases import NOW, batch, in_python, outcome, randoms


def delay_headers(rng):
    names = [DELAY_HEADER, DELAY_HEADER, DELAY_HEADER[:-1], DELAY_HEADER + "x", DELAY_HEADER.upper(), ""]
    values = [b"%d" % (NOW + rng.randrange(3)), b"0", None, b"", b"-1", b"soon", b"9" * 19, DELAY_HEADER.encode()]
    return tuple((rng.choice(names), rng.choice(values)) for _ in range(rng.choice([0, 1, 1, 3])))


def placed(rng, base_offset):
    data, codec = batch(rng, stored=rng.random() < 0.5, headers=delay_headers), rng.choice([Codec.NONE, Codec.GZIP])
    header = read_header(data)._replace(base_offset=base_offset, attributes=codec)
    return assemble(header, compress(codec, data[HEADER_BYTES:]))


def split(*arguments):
    return outcome(lambda: [repr(chunk) for chunk in split_batches(*arguments)])


def test_chunks():
    seen = Counter()
    for rng in randoms():
        first = placed(rng, 1000)
        data = first + placed(rng, read_header(first).next_offset) * rng.randrange(2)
        reading = Reading(delays=rng.random() < 0.8, keys=rng.random() < 0.5)
        arguments = data, rng.choice([1000, 1003]), rng.choice([1075, 2**40]), rng.choice([4, 4096]), reading
        with in_python(chunks):
            expected = split(*arguments)
        assert split(*arguments) == expected, rng.label
        seen["refused"] += isinstance(expected, tuple)
        seen["delayed"] += f": {NOW + 1}" in str(expected)
        seen["malformed"] += f": {MALFORMED}" in str(expected)
        seen["runs"] += 1
    assert min(seen.values()) > seen["runs"] / 50, seen
