"""Stories about a mirrored topic, and the bugs that they and the seeds must catch."""

from functools import partial

import pytest

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.node import mirrors
from skidway.broker.node.partitions import Partitions
from skidway.wire.errors import Code
from tests.simulation.gateway.stage import new_group
from tests.simulation.loop import Violation
from tests.simulation.mirrors.workload import MirrorWorkload
from tests.simulation.planted import wrap
from tests.simulation.seeds import MIRRORS_EVERY, Run
from tests.simulation.story import CONTROLLER, Actor, code_of, story


class Stage:
    """Every step goes through the controller, which holds no replica and so forwards it."""

    async def set(self, cluster):
        self.mirror = mirror = MirrorWorkload(cluster)
        self.epoch = await self.do(mirror.take_over)
        self.partition = Actor(cluster, mirror.ledger, -1)
        await self.partition.in_sync(*self.partition.replicas)
        for _ in range(12):
            mirror.source.grow()
        return self

    def do(self, step, *arguments):
        return self.mirror.call(CONTROLLER, partial(step, *arguments))

    def write(self, offset, batches, epoch=None):
        return self.do(self.mirror.write, epoch or self.epoch, offset, *self.mirror.source.read(offset, batches))

    async def check(self):
        await self.partition.in_sync(*self.partition.replicas)
        self.mirror.wind_down()
        await self.mirror.check()


@story
async def test_a_range_that_is_repeated_or_early_puts_no_record_anywhere_but_at_its_offset(cluster):
    stage = await Stage().set(cluster)
    second = await stage.write(0, 2)
    early = await stage.write(stage.mirror.source.read(second, 3)[1], 2)
    leader = stage.partition.leader
    await stage.partition.stop(leader)
    leader.start()
    await stage.partition.in_sync(*stage.partition.replicas)
    assert await stage.write(0, 4) > second
    await stage.check()
    assert code_of(early) is Code.MIRROR_OUT_OF_STEP


@story
async def test_a_successor_fences_a_mirror_and_a_promotion_fences_them_all(cluster):
    stage = await Stage().set(cluster)
    end = await stage.write(0, 2)
    assert code_of(await stage.do(stage.mirror.produce)) is Code.TOPIC_MIRRORED
    successor = await stage.do(stage.mirror.take_over)
    assert code_of(await stage.write(end, 1)) is Code.MIRROR_FENCED
    end = await stage.write(end, 1, successor)
    await stage.do(stage.mirror.promote)
    assert code_of(await stage.write(end, 1, successor)) is Code.NOT_MIRRORED
    assert code_of(await stage.do(stage.mirror.take_over)) is Code.NOT_MIRRORED
    assert await stage.do(stage.mirror.produce) == end
    await stage.check()


@story
async def test_a_commit_neither_passes_the_replicated_records_nor_goes_back(cluster):
    stage = await Stage().set(cluster)
    await new_group(cluster)
    end = await stage.write(0, 2)
    stall = stage.partition.stall(stage.partition.replicas[1])
    unreplicated = stage.write(end, 2)
    await cluster.until(lambda: stage.partition.log(stage.partition.leader).end_offset > end)
    assert await stage.do(stage.mirror.commit, stage.epoch, 10_000) == end
    assert await stage.do(stage.mirror.commit, stage.epoch, 0) == end
    stall.release()
    await unreplicated
    await stage.check()


def fill_the_hole_before_an_early_range(patch):
    def write(original, self, topic, partition, batches, span):
        span.first_offset = 0
        return original(self, topic, partition, batches, span)

    wrap(patch, mirrors.Mirrors, "write", write)


def let_producers_in(patch):
    patch.setattr(Partitions, "_writable", lambda self, topic, partition, *_, **__: self.leader(topic, partition))


def cap_commits_at_the_log_end(patch):
    async def list_offsets(original, *arguments, **options):
        found = await original(*arguments, **options)
        for offsets in found:
            offsets.high_watermark = offsets.log_end_offset
        return found

    wrap(patch, PartitionRouter, "list_offsets", list_offsets)


@pytest.mark.parametrize(
    ("plant", "tell", "rule"),
    [
        (
            fill_the_hole_before_an_early_range,
            test_a_range_that_is_repeated_or_early_puts_no_record_anywhere_but_at_its_offset,
            "wrong copy",
        ),
        (let_producers_in, test_a_successor_fences_a_mirror_and_a_promotion_fences_them_all, "foreign record"),
        (cap_commits_at_the_log_end, test_a_commit_neither_passes_the_replicated_records_nor_goes_back, "commit ahead"),
    ],
)
def test_a_story_catches(monkeypatch, plant, tell, rule):
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        tell()
    assert caught.value.rule == rule


@pytest.mark.slow
def test_some_seed_catches_a_hole_that_is_filled(monkeypatch):
    fill_the_hole_before_an_early_range(monkeypatch)
    with pytest.raises(Violation) as caught:
        for seed in range(MIRRORS_EVERY - 1, 100, MIRRORS_EVERY):
            Run(seed).play()
    assert caught.value.rule == "wrong copy"
