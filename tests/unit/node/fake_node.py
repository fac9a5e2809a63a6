"""A node with one state partition, whose replication the test controls."""

import asyncio
from types import SimpleNamespace

from skidway.broker.node.writes import Write
from skidway.coordinator.metadata.image import Image, Partition, Topic
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.wire.batch import read_header, stamp

NEVER = float("inf")


class FakeNode:
    """Also its own `partitions`, leader replica and log."""

    node_id = 1
    config = SimpleNamespace(commit_retention=None)

    def __init__(self):
        self.partitions = self.log = self
        self.skew = 0.0
        self.env = SimpleNamespace(now=lambda: asyncio.get_running_loop().time() + self.skew, wall_ms=lambda: 1000)
        self.batches, self.writes, self.watchers = [], [], []
        self.start_offset = self.end_offset = self.high_watermark = self.purged_below = self.epoch = 0
        self.replicating, self.refusal = True, None
        self.elect(1)

    def elect(self, leader):
        self.epoch += 1
        commits = Topic(COMMITS_TOPIC, "c", {}, (Partition(0, (1, 2), (1, 2), leader, self.epoch),))
        topic = Topic("t", "id-t", {}, tuple(Partition(index, (1,), (1,), 1) for index in range(400)))
        self.image = Image(topics={COMMITS_TOPIC: commits, "t": topic})
        for watcher in self.watchers:
            watcher()

    def on_image(self, watcher):
        self.watchers.append(watcher)

    def leader(self, topic, partition):
        return self

    def append(self, topic, partition, batch, internal):
        if self.refusal:
            raise self.refusal
        assert len(batch) <= self.image.topics[COMMITS_TOPIC].config.max_message_bytes
        self.batches.append(stamp(batch, self.end_offset, self.epoch))
        self.writes.append(Write("", self.end_offset, read_header(self.batches[-1]).next_offset))
        self.end_offset = self.writes[-1].next_offset
        if self.replicating:
            self.replicate()
        return self.writes[-1]

    def replicate(self):
        self.replicating, self.high_watermark = True, self.end_offset
        for write in self.writes:
            write.finish()

    def read(self, offset, max_bytes):
        return next(batch for batch in self.batches if read_header(batch).next_offset > offset)


async def idle():
    """Lets everything run that waits on nothing but other tasks."""
    for _ in range(50):
        await asyncio.sleep(0)
