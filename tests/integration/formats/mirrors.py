"""The fixtures' copies of another cluster's topics: one is still mirrored, and the other has been promoted."""

from skidway.client._connection import io_thread
from skidway.client._mirror.writer import MirrorWriter
from skidway.v1.broker_pb2 import MirrorSource
from skidway.wire.batch import seal_batch, stamp
from tests.records import encode_values

_SOURCE = MirrorSource(name="kafka://elsewhere:9092", cluster_id="elsewhere", topic_id="0123")
_SOURCE_EPOCH = 4


def _mirror(broker, name, batches=(), next_offset=0):
    """Returns the mirror's epoch, and the offset and the source's epoch at which it began."""

    async def copy():
        writer = MirrorWriter([broker.address], None, 30)
        try:
            topic = await writer.start(name, _SOURCE, 1, {"retention.ms": "-1"})
            (partition,) = topic.partitions
            began = topic.epoch, partition.next_offset, partition.source_epoch
            if batches:
                partition.write(batches, next_offset, source_epoch=_SOURCE_EPOCH)
            await writer.flush()
            return began
        finally:
            await writer.close()

    return io_thread.run_blocking(copy())


def fill(broker, admin, timestamp_ms):
    batch = seal_batch(encode_values([b"copied"]), 1, timestamp_ms, timestamp_ms)
    for name in ("mirrored", "taken-over"):
        _mirror(broker, name, [stamp(batch, offset, _SOURCE_EPOCH) for offset in (3, 9)], 10)
    admin.promote_topic("taken-over")


def check(broker, admin):
    assert _mirror(broker, "mirrored") == (2, 10, _SOURCE_EPOCH)
    assert [admin.promote_topic(name) for name in ("mirrored", "taken-over")] == [True, False]
