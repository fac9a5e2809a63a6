"""What keeps a consumer's memory bounded and its positions right."""

from types import SimpleNamespace

from skidway.client._consumer.fetcher import split
from skidway.client._consumer.subscription import Chunk, PartitionState, Subscription
from skidway.wire.batch import seal_batch, stamp
from skidway.wire.compression import Codec
from tests.records import encode_values


def batch(offset, size, codec=Codec.NONE):
    return stamp(seal_batch(encode_values([b"x" * size]), 1, 0, 0, codec=codec), offset, 0)


def test_small_batches_share_a_chunk_but_large_or_compressed_ones_end_it():
    batches = [batch(0, 1), batch(1, 1), batch(2, 100_000), batch(3, 100_000, Codec.ZSTD), batch(4, 1), batch(7, 1)]
    expected = [Chunk(batches[1] + batches[2], 3), Chunk(batches[3], 4), Chunk(batches[4] + batches[5], 8)]
    assert split(b"".join(batches), 1) == expected


def test_a_reply_that_a_seek_or_another_reply_has_overtaken_is_dropped():
    subscription, state = Subscription(SimpleNamespace(values=None)), PartitionState("t", "id", 0)
    subscription.add(state)
    subscription.begin(state, 0)
    before = state.buffer
    for _ in range(2):
        subscription.fetched(state, before, 0, [Chunk(b"abc", 1)])
    assert (list(state.buffer.chunks), state.buffer.size) == ([Chunk(b"abc", 1)], 3)
    subscription.move(state, 1)
    subscription.fetched(state, before, 1, [Chunk(b"def", 2)])
    assert (list(state.buffer.chunks), state.buffer.size, state.buffer.next_offset) == ([], 0, 1)


def test_the_fetcher_is_woken_once_when_the_buffers_together_have_room_again():
    subscription, wakes = Subscription(SimpleNamespace(buffer_bytes=10, partition_bytes=100)), []
    subscription.wake_io = lambda: wakes.append(sum(state.buffer.size for state in subscription.all()))
    for partition in range(5):
        subscription.add(state := PartitionState("t", "id", partition))
        subscription.begin(state, 0)
        subscription.fetched(state, state.buffer, 0, [Chunk(b"abc", 1)])
    assert subscription.is_full()
    for state in subscription.all():
        subscription.take_chunk(state.buffer)
    assert wakes == [9] and not subscription.is_full()
