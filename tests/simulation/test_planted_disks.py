"""A planted bug for each way in which a disk can be sick, and the story that must catch it."""

import errno
from functools import partial

import pytest

from skidway.broker.node import disk_monitor
from skidway.broker.node.disk_monitor import DiskMonitor
from skidway.broker.replication.disk_standing import DiskStanding
from skidway.broker.replication.leadership import Leadership
from skidway.broker.storage import watch
from skidway.broker.storage.cold_reads import CachedOnly
from skidway.broker.storage.durability import Durability
from skidway.broker.storage.log import Log
from skidway.broker.storage.reader import Reader
from skidway.broker.storage.watch import WatchedDisk
from skidway.coordinator.raft.api import StoreHealth
from tests.simulation import test_sick_disks as stories
from tests.simulation.loop import Violation
from tests.simulation.planted import wrap


def overlook(number):
    def plant(patch):
        wrap(patch, watch, "_blames_the_disk", lambda original, e, *call: e.errno != number and original(e, *call))
        overlook_the_raft_store(patch)
        patch.setattr(WatchedDisk, "_raise_if_gone", lambda self: None)

    plant.__name__ = f"overlook_{errno.errorcode[number]}"
    return plant


def overlook_the_raft_store(patch):
    patch.setattr(DiskMonitor, "_raft_health", lambda self: StoreHealth(None, None))


def overlook_a_hang(patch):
    patch.setattr(disk_monitor, "HANG_SECONDS", float("inf"))


def overlook_slowness(patch):
    patch.setattr(watch, "SLOW_CALL_SECONDS", float("inf"))


def come_back_without_a_trial(patch):
    wrap(
        patch,
        DiskStanding,
        "on_good_probe",
        lambda original, self, now, **_: [original(self, now + n) for n in (0, 99)],
    )


def trust_the_pages_of_a_failed_sync(patch):
    patch.setattr(Durability, "_write_again", lambda *arguments: None)


def write_evicted_pages_again_unchecked(patch):
    patch.setattr(Reader, "check_from", lambda self, offset: self.end_offset)


def blame_the_followers(patch):
    patch.setattr(Leadership, "excuse_followers", lambda self, now: None)


def read_on_the_loop(patch):
    patch.setattr(CachedOnly, "__init__", lambda self, disk: setattr(self, "read", disk.read))


def sync_on_the_loop(patch):
    async def flush(self):
        self.durability._sync([self.state.segments[-1].path] if self.size_bytes else [], [], [])

    patch.setattr(Log, "flush", flush)


def sick(fault, is_controller=False):
    tell = stories.test_the_others_carry_on_and_the_broker_says_why_and_comes_back
    return partial(tell, fault=fault, is_controller=is_controller)


failed_sync = stories.test_records_whose_sync_failed_are_written_again_or_copied_again
STORIES = {
    overlook(errno.EIO): (sick("errors"), "outage"),
    overlook(errno.EROFS): (sick("read-only"), "outage"),
    overlook(errno.ENOENT): (sick("vanished"), "outage"),
    overlook_the_raft_store: (sick("failed Raft commits"), "flapping"),
    overlook_a_hang: (sick("hung syncs", is_controller=True), "outage"),
    overlook_slowness: (sick("slow"), "outage"),
    come_back_without_a_trial: (sick("errors in segments"), "flapping"),
    trust_the_pages_of_a_failed_sync: (partial(failed_sync, evicted=False), "lost record"),
    write_evicted_pages_again_unchecked: (partial(failed_sync, evicted=True), "lost record"),
    blame_the_followers: (
        stories.test_a_leader_that_cannot_read_does_not_blame_its_follower,
        "healthy follower dropped",
    ),
    read_on_the_loop: (sick("hung reads"), "blocked loop"),
    sync_on_the_loop: (partial(failed_sync, evicted=False), "blocked loop"),
}


@pytest.mark.parametrize("plant", STORIES)
def test_a_story_catches(monkeypatch, plant):
    tell, rule = STORIES[plant]
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        tell()
    assert caught.value.rule == rule
