"""Seeded records and batches, sound and damaged. SKIDWAY_KERNEL_SEEDS=FIRST:END chooses the seeds."""

import os
import random
from contextlib import ExitStack, contextmanager
from unittest import mock

from skidway.wire.batch import LOG_APPEND_TIME, BatchHeader, assemble
from skidway.wire.errors import Fault
from skidway.wire.varint import encode_unsigned, encode_varint

NOW = 1_800_000_000_000
EDGES = [sign * (2**bits + step) for bits in (6, 13, 20, 27, 31, 34, 61, 62) for step in (-1, 0) for sign in (1, -1)]
_TEXT_BYTES = b"a\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf4\xf5\xff"


def randoms(share=1):
    """One generator for each seed, or for one in `share` of them."""
    for seed in range(*map(int, os.environ.get("SKIDWAY_KERNEL_SEEDS", "0:10000").split(":")), share):
        rng = random.Random(seed)
        rng.label = f"seed {seed}"
        yield rng


@contextmanager
def in_python(*modules):
    """Turns the kernel off in these modules."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch.object(module, "COMPILED", False))
        yield


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Fault as fault:
        return fault.code, fault.message


def data(rng):
    return rng.choice([None, b"", *(rng.randbytes(rng.choice([1, 2, 3, 5, 8, 63, 64, 200])) for _ in range(3))])


def headers(rng):
    names = ["", "trace", "größe", "\u0800\uffff", "\U00010000\U0010ffff"]
    return tuple((rng.choice(names), data(rng)) for _ in range(rng.choice([0, 0, 0, 1, 3])))


def batch(rng, *, stored, headers=headers):
    """Half are sound. The others have odd numbers, odd text or flipped bytes, and yet the right checksum."""
    oddness = rng.choice([0, 0, 0.005, 0.03])

    def odd():
        return rng.random() < oddness

    def number(value):
        if not odd():
            return encode_varint(value)
        whole = encode_varint(value)
        padded = whole[:-1] + bytes([whole[-1] | 0x80]) + b"\x80" * rng.randrange(10) + b"\x00"
        others = [encode_varint(rng.choice([-2, -1, value - 1, value + 1, *EDGES])), encode_unsigned(2**69 - 1)]
        return rng.choice([padded, *others])

    def span(field):
        return number(-1) if field is None else number(len(field)) + field

    def name(text):
        return bytes(rng.choices(_TEXT_BYTES, k=rng.randint(1, 4))) if odd() or odd() else text.encode()

    body, delta, count = bytearray(), -1, rng.choice([1, 2, 5, 20])
    for _ in range(count):
        delta += rng.choice([1, 1, 70]) if stored else 1
        pairs = headers(rng)
        fields = [b"\x00", number(rng.choice([0, 0, 5, -9000])), number(delta), span(data(rng)), span(data(rng))]
        body += span(b"".join([*fields, number(len(pairs)), *(span(name(n)) + span(v) for n, v in pairs)]))
    if oddness and rng.random() < 0.4:
        at = rng.randrange(len(body))
        body[at : at + rng.choice([0, 1, 1, 3, len(body)])] = rng.randbytes(rng.choice([0, 1, 1]))
    attributes = LOG_APPEND_TIME if stored and rng.random() < 0.2 else 0
    base, first = (rng.choice([*EDGES, 2**63 - 1, -(2**63)]) if odd() else usual for usual in (stored * 1000, NOW))
    count += rng.choice([-1, 1, -30]) if odd() else 0
    return assemble(BatchHeader(base, 0, 0, attributes, delta, first, NOW + 5, -1, -1, -1, count), bytes(body))
