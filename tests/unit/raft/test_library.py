"""The layer leans on private parts of PySyncObj. These tests fail if one of them stops taking effect."""

import pickle
import random
import time

import pysyncobj.pickle
import pysyncobj.syncobj
import pytest
from pysyncobj import SyncObj

from skidway.coordinator.raft import engine
from tests.unit.raft.cluster import Cluster, Packet


def eventful_run():
    """Elections, compaction, a snapshot transfer, a restart and a recovery. Returns every message sent."""
    sent = []
    cluster = Cluster(compact_after_entries=2)
    cluster.hold = sent.append
    cluster.start(1, 2, 3)
    cluster.elect(1)
    # A payload is opaque even when it is a pickle, of what the library would take for a call of its first method.
    payloads = [pickle.dumps((0, [n]), 2) for n in range(6)]
    cluster.commit(*payloads)
    cluster.restart(1)
    cluster.wipe(2)
    cluster.run(3)
    cluster.converge_on(*payloads)
    assert cluster[2].restores == 1
    return sent


def forbidden(*args, **kwargs):
    pytest.fail("the library called what the layer must keep it from")


def test_the_library_neither_pickles_nor_draws_random_numbers_nor_takes_snapshots(monkeypatch):
    for name in ("load", "loads", "dump", "dumps"):
        monkeypatch.setattr(pysyncobj.pickle, name, forbidden)
    for name in ("serialize", "deserialize", "getTransmissionData", "setTransmissionData"):
        monkeypatch.setattr(pysyncobj.syncobj.Serializer, name, forbidden)
    monkeypatch.setattr(pysyncobj.syncobj.createJournal(None).__class__, "add", forbidden)
    monkeypatch.setattr(random, "random", forbidden)
    assert eventful_run()


def test_the_librarys_own_clock_decides_nothing(monkeypatch):
    expected = eventful_run()
    readings = iter(range(int(time.monotonic()), 10**12, 10**4))
    monkeypatch.setattr(pysyncobj.syncobj, "monotonicTime", lambda: next(readings))
    assert eventful_run() == expected


@pytest.mark.parametrize("name", engine.PRIVATE_NAMES)
def test_the_library_still_uses_each_private_name(name):
    used = {
        used for member in vars(SyncObj).values() if hasattr(member, "__code__") for used in member.__code__.co_names
    }
    assert f"_SyncObj__{name}" in used


def test_the_list_of_private_names_is_complete():
    classes = (engine.Engine, engine._Hooked)
    names = {name for cls in classes for name in vars(cls)}
    names |= {
        name for cls in classes for f in vars(cls).values() if hasattr(f, "__code__") for name in f.__code__.co_names
    }
    assert {name.removeprefix("_SyncObj__") for name in names if name.startswith("_SyncObj__")} == set(
        engine.PRIVATE_NAMES
    )


def test_a_library_without_a_hooked_method_is_refused(monkeypatch):
    monkeypatch.delattr(SyncObj, "_SyncObj__doApplyCommand")
    with pytest.raises(RuntimeError, match=r"no doApplyCommand: install pysyncobj==0\.3\.17"):
        Cluster.led_by_1(1)


def test_malformed_messages_and_strangers_change_nothing():
    cluster = Cluster.led_by_1()
    cluster.commit(b"x")
    before = cluster.stores[2].load()
    append = {"sequence": 1, "previous_index": 3, "previous_term": 1, "entries": [{"term": 1, "payload": b"y"}]}
    good = cluster.compose(1, 2, append=append)
    bad = [
        Packet(1, 2, b""),
        Packet(1, 2, b"\xff" * 20),
        Packet(1, 2, pickle.dumps({"type": "append_entries"})),
        Packet(1, 2, good.data[:-1]),
        Packet(2, 2, good.data),
        Packet(4, 2, good.data),
        cluster.compose(1, 2, append=append, recipient=3),
        cluster.compose(1, 2, append=append, founders=[]),
        cluster.compose(1, 2, append=append, voting=False),
        cluster.compose(1, 2, append=append, term=2**64 - 1),
        cluster.compose(1, 2, append=append | {"previous_index": 0}),
        cluster.compose(1, 2, append=append | {"entries": [{"term": 2}]}),
        cluster.compose(1, 2, append=append | {"entries": [{"term": 0}]}),
        cluster.compose(1, 2, snapshot_chunk={"last_index": 9, "last_term": 1, "size": 2**40}),
        cluster.compose(1, 2, snapshot_chunk={"last_index": 9, "last_term": 1, "size": 1, "data": b"too long"}),
    ]
    for packet in bad:
        assert cluster.answers(packet) == []
    assert cluster.stores[2].load() == before
    assert cluster.answers(good)


def test_an_ack_for_entries_that_were_never_sent_is_ignored():
    cluster = Cluster.led_by_1()
    cluster.split()
    cluster.run(0.2)
    for sequence in range(20):
        cluster.deliver(cluster.compose(2, 1, ack={"sequence": sequence, "matched_index": 99}))
    cluster.propose(1, b"x")
    assert cluster.history == []


def test_a_flood_between_ticks_is_cut_off():
    cluster = Cluster.led_by_1()
    probe = cluster.compose(1, 2, probe={})
    for _ in range(20_000):
        cluster[2].member.receive(1, probe.data)
    cluster.tick(2)
    assert 0 < len(cluster.in_flight) < 20_000
