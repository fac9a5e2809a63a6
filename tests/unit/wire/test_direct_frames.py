"""The direct port's parser gives back what was encoded however it is cut up, and survives anything else."""

import random

import pytest

from skidway.wire.direct.dialling import Failures
from skidway.wire.direct.frames import FrameParser, Kind, encode
from skidway.wire.errors import Fault

LIMIT = 1 << 20


def random_frames(rng):
    def blob():
        return rng.randbytes(rng.choice([0, 1, 12, 13, 300, rng.randrange(17_000), rng.choice([5, 140_000])]))

    return [
        (rng.choice(list(Kind)), blob(), [blob() for _ in range(rng.randrange(4))]) for _ in range(rng.randrange(6))
    ]


def encoded(frames):
    return b"".join(
        piece for kind, message, batches in frames for piece in encode(kind, message, [(b[:7], b[7:]) for b in batches])
    )


def parse(data, rng):
    """The frames are copied only at the end, so a buffer that was used again would show."""
    parser, frames, rest = FrameParser(), [], memoryview(data)
    parser.max_bytes, parser.max_batches = LIMIT, 10
    while rest:
        room = parser.buffer()
        assert 0 < len(room) <= LIMIT
        count = min(len(room), len(rest), rng.choice([1, 5, 13, 1000, LIMIT]))
        room[:count], rest = rest[:count], rest[count:]
        parser.filled(count)
        if parser.is_full or not rest or rng.random() < 0.5:  # The reader may lag behind the socket.
            frames += iter(parser.take, None)
    return [(kind, message, [bytes(batch) for batch in batches]) for kind, message, batches in frames]


def test_frames_come_back_whole():
    for seed in range(400):
        rng = random.Random(seed)
        frames = random_frames(rng)
        assert parse(encoded(frames), rng) == frames, seed


def test_damaged_bytes_give_a_fault_or_frames_that_encode_to_them():
    faults = 0
    for seed in range(1500):
        rng = random.Random(seed)
        frames = random_frames(rng)
        data = bytearray(encoded(frames) + rng.randbytes(30))
        start = len(encoded(frames[: rng.randint(0, len(frames))]))
        data[start + rng.randrange(21)] = rng.choice([0, 1, 3, 255, rng.randrange(256)])
        try:
            assert data.startswith(encoded(parse(data, rng))), seed
        except Fault:
            faults += 1
    assert faults > 500


def test_a_large_batch_is_not_copied():
    batch = bytes(200_000)
    assert list(encode(Kind.MESSAGE, b"m", [[batch]]))[1] is batch


def test_the_layout_is_as_documented():
    assert (
        encoded([(Kind.MESSAGE, b"m", [b"ab", b""])]).hex() == "03000000020000000100000002" + "00000002000000006d6162"
    )


@pytest.mark.parametrize(
    ("failed_at", "due_at"), [([0], 2), ([0, 1], 2), ([0, 2], 6), ([0, 2, 6], 14), ([0, 2, 99], 101)]
)
def test_a_port_that_keeps_failing_is_tried_less_often(failed_at, due_at):
    failures = Failures()
    for now in failed_at:
        failures.add("port", now)
    assert (failures.is_due("port", due_at - 0.1), failures.is_due("port", due_at)) == (False, True)
