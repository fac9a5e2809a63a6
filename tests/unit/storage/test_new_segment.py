import asyncio
import random

from skidway.broker.storage.store import LogStore
from skidway.coordinator.metadata.topic_config import TopicConfig
from skidway.wire.batch import read_header, seal_batch
from skidway.wire.records import encode_record
from tests.simulation.disk import SimulatedDisk


def test_a_segment_whose_file_is_made_during_a_flush_has_its_name_synced_by_the_next():
    disk, meanwhile = SimulatedDisk(random.Random(1)), []
    batch = seal_batch(encode_record(0, 0, None, b"v"), 1, 1, 1)

    async def offload(work):
        result = work()
        if meanwhile:
            meanwhile.pop()()
        return result

    async def run():
        log = (await LogStore.open(disk, offload, 0)).create("t", "a" * 32, 0, TopicConfig(flush_messages=1))

        def append():
            log.append_as_leader(batch, read_header(batch), 0, 1)

        append()
        log.roll()
        meanwhile.append(append)
        await log.flush()
        await log.flush()
        disk.power_cut(lose_everything_unsynced=True)
        (reopened,) = (await LogStore.open(disk, offload, 0)).logs.values()
        return log.flushed_offset, reopened.end_offset

    assert asyncio.run(run()) == (2, 2)
