"""A store with one log on a simulated disk, driven from plain test code."""

from __future__ import annotations

import asyncio
import random

from skidway.broker.storage.log import NotCached
from skidway.broker.storage.store import LogStore
from skidway.coordinator.metadata.topic_config import TopicConfig
from skidway.wire.batch import iter_batches, read_header, seal_batch
from skidway.wire.compression import Codec
from skidway.wire.errors import Fault
from skidway.wire.records import decode_records, encode_record
from tests.simulation.disk import SimulatedDisk

TOPIC_ID = "ab" * 16
KEY = (TOPIC_ID, 0)
EPOCH_MS = 1_700_000_000_000


async def inline(work):
    await asyncio.sleep(0)
    return work()


async def cut_durably(log, offset):
    try:
        log.truncate(offset)
    except NotCached:
        await log.truncate_from_disk(offset)
    if log.durability.unsettled:
        await log.flush()


def batch(*records, at=EPOCH_MS, producer=(-1, -1, -1), codec=Codec.NONE):
    """A record is a value, or a (key, value) pair."""
    pairs = [record if isinstance(record, tuple) else (None, record) for record in records]
    body = b"".join(encode_record(delta, 0, key, value) for delta, (key, value) in enumerate(pairs))
    identity = dict(zip(("producer_id", "producer_epoch", "base_sequence"), producer, strict=True))
    return seal_batch(body, len(pairs), at, at, codec=codec, **identity)


def code_of(action, *arguments, **options):
    """The code of the Fault that the call raises, or None."""
    try:
        action(*arguments, **options)
    except Fault as fault:
        return fault.code
    return None


class Rig:
    def __init__(self, loop, seed=0, disk=None, offload=inline, **settings):
        self.loop = loop
        self.disk = disk or SimulatedDisk(random.Random(seed))
        self.offload = offload
        self.config = TopicConfig(**settings)
        self.now = EPOCH_MS
        self.damage_reports = []
        self.open()

    def run(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def call(self, action, *arguments):
        """Calls on the loop, as the node does, and lets callbacks run."""

        async def on_loop():
            return action(*arguments)

        return self.run(on_loop())

    def open(self):
        self.store = self.run(LogStore.open(self.disk, self.offload, self.now))
        self.store.on_damage = lambda log: self.damage_reports.append(log.damage)
        self.log = self.store.logs.get(KEY) or self.store.create("orders", TOPIC_ID, 0, self.config)
        self.log.config = self.config

    def close(self):
        return self.run(self.store.close())

    def restart(self):
        assert self.close()
        self.open()

    def power_cut(self, **options):
        self.disk.power_cut(**options)
        self.open()

    def append(self, *records, epoch=1, commit=True, **options):
        data = batch(*records, **{"at": self.now, **options})
        appended = self.log.append_as_leader(data, read_header(data), epoch, self.now)
        if commit:
            self.log.high_watermark = self.log.end_offset
        return appended

    def fill(self, count, size=100, **options):
        for _ in range(count):
            self.append((b"%d" % self.log.end_offset).ljust(size, b"."), **options)

    def flush(self):
        self.run(self.log.flush())

    def maintain(self, after_ms=0, expiry_ms=None):
        self.now += after_ms
        self.run(self.store.maintain(self.now, expiry_ms))

    def read(self, offset=0, max_bytes=1 << 30, limit=1 << 62, at_least_one=True):
        """As a fetch does: from the page cache, or else from the disk, which gives one segment at a time."""
        try:
            return self.call(self.log.read, offset, max_bytes, limit, at_least_one)
        except NotCached:
            data = self.run(self.log.read_from_disk(offset, max_bytes, limit, at_least_one))
        if not data:
            return data
        offset = max(header.next_offset for _, header in iter_batches(data))
        try:
            return data + self.read(offset, max_bytes - len(data), limit, at_least_one=False)
        except Fault:
            return data

    def offset_for_time(self, timestamp_ms, limit):
        return self.run(self.log.offset_for_time(timestamp_ms, limit))

    def truncate(self, offset):
        self.run(cut_durably(self.log, offset))

    def reset(self, offset, **options):
        self.log.reset(offset, **options)
        self.flush()

    def records(self, offset=0):
        return decode_records(self.read(offset), from_offset=max(offset, self.log.start_offset))

    def offsets(self, offset=0):
        return [record.offset for record in self.records(offset)]

    def pairs(self):
        return [(record.key, record.value) for record in self.records()]

    def headers(self):
        return [header for _, header in iter_batches(self.read())]

    def paths(self, suffix=".log"):
        return [path for path in self.disk.files() if path.endswith(suffix)]

    def follow(self, leader, max_bytes=1 << 30):
        """Reconciles with the leader and copies its log, as a follower does."""
        log = self.log
        while True:
            if log.last_epoch >= 0:
                epoch, end = leader.log.end_of_epoch(log.last_epoch)
                if epoch < log.last_epoch or end < log.end_offset:
                    self.truncate(min(end, log.end_of_epoch(epoch)[1]))
                    continue
            if log.end_offset < leader.log.start_offset:
                self.reset(leader.log.start_offset)
            data = leader.read(log.end_offset, max_bytes)
            if not data:
                return
            log.append_as_follower(data, 1 << 30, self.now)
            if log.needs_flush:
                self.flush()
