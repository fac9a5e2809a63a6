"""Schedules under which PySyncObj alone loses commits or diverges, run against the layer."""

import pytest

from skidway.coordinator.raft.api import MAX_PAYLOAD_BYTES
from tests.unit.raft.cluster import Cluster, Packet


def numbered(count):
    return [b"payload-%d" % n for n in range(count)]


def test_a_vote_survives_a_crash():
    cluster = Cluster.led_by_1()
    assert cluster.grants_vote(2, candidate=1, term=5)
    cluster.restart(2)
    assert not cluster.grants_vote(2, candidate=3, term=5)
    assert cluster.grants_vote(2, candidate=3, term=6)


def test_a_commit_survives_a_crash_of_all_who_hold_it():
    cluster = Cluster.led_by_1()
    cluster.split({1, 2})
    cluster.commit(b"x")
    cluster.kill(1)
    cluster.restart(2)
    cluster.converge_on(b"x")


@pytest.mark.parametrize("victim", [1, 2])
def test_nothing_commits_on_the_strength_of_an_unsynced_entry(victim):
    cluster = Cluster.led_by_1()
    cluster.split({1, 2})
    cluster.stores[victim].power_cut = "before"
    cluster.propose(1, b"x")
    assert victim not in cluster.voters
    assert cluster.history == []


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_crash_during_compaction_keeps_the_entries_after_the_snapshot(moment):
    cluster = Cluster.led_by_1(compact_after_entries=3)
    cluster.split({1, 2})
    cluster.commit(b"a")
    # Node 2 stores b and x before it learns that b, which makes a snapshot due, is committed.
    cluster.hold = lambda packet: packet.message.append.commit_index > 3
    cluster.propose(1, b"b", b"x")
    cluster.release()
    commit_of_b = cluster.compose(1, 2, append={"previous_index": 5, "previous_term": 1, "commit_index": 4})
    assert cluster[1].applied == [b"a", b"b", b"x"]
    cluster.stores[2].power_cut = moment
    cluster.deliver(commit_of_b)
    assert 2 not in cluster.voters
    assert cluster.stored(2) == {"before": [b"a", b"b", b"x"], "after": [b"x"]}[moment]
    cluster.kill(1)
    cluster.start(2)
    cluster.converge_on(b"a", b"b", b"x")


def test_a_repeated_heartbeat_cuts_nothing_from_the_log():
    cluster = Cluster.led_by_1()
    cluster.split({1, 2})
    cluster.hold = lambda packet: packet.to == 2
    cluster.run(0.2)
    heartbeats = cluster.release()
    assert heartbeats
    cluster.commit(b"x")
    cluster.kill(1)
    cluster.deliver(*heartbeats)
    assert cluster.stored(2) == [b"x"]
    cluster.converge_on(b"x")


def test_a_second_copy_of_the_first_batch_leaves_the_later_batches():
    cluster = Cluster.led_by_1(batch_bytes=100)
    cluster.split({1, 2})
    cluster.hold = lambda packet: packet.to == 2
    cluster.propose(1, *numbered(3))
    (first_batch,) = cluster.release()
    assert len(first_batch.message.append.entries) == 2
    cluster.deliver(first_batch)
    cluster.settle()
    assert cluster[1].applied == numbered(3)
    cluster.kill(1)
    cluster.deliver(first_batch)
    cluster.converge_on(*numbered(3))


def deposed_leader_behind_a_snapshot():
    cluster = Cluster.led_by_1(compact_after_entries=2, batch_bytes=20)
    cluster.split({2, 3})
    cluster.propose(1, *[b"ghost-%d" % n for n in range(9)])
    cluster.elect(2)
    cluster.commit(*numbered(8))
    return cluster


def test_a_snapshot_under_way_commits_none_of_the_followers_own_entries():
    cluster = deposed_leader_behind_a_snapshot()
    cluster.converge_on(*numbered(8))
    assert cluster[1].restores == 1


def test_a_heartbeat_commits_only_as_far_as_the_logs_are_known_to_match():
    cluster = Cluster.led_by_1()
    cluster.split({2, 3})
    cluster.propose(1, b"ghost", b"ghost too")
    cluster.elect(2)
    cluster.commit(b"x")
    append = {"sequence": 1, "previous_index": 2, "previous_term": 1, "commit_index": 4}
    cluster.heal()
    (ack,) = cluster.answers(cluster.compose(2, 1, append=append))
    assert ack.message.ack.matched_index == 2
    assert cluster[1].applied == []
    cluster.converge_on(b"x")


def test_a_repeated_snapshot_leaves_newer_entries():
    cluster = Cluster.led_by_1(compact_after_entries=3)
    cluster.split({1, 3})
    cluster.commit(*numbered(8))
    chunks = []
    cluster.split({1, 2})
    cluster.hold = lambda packet: packet.kind == "snapshot_chunk" and chunks.append(packet)
    cluster.commit(b"x")
    assert cluster[2].restores == 1
    cluster.kill(1)
    cluster.deliver(*chunks)
    assert cluster[2].restores == 1
    cluster.converge_on(*numbered(8), b"x")


def test_an_ack_from_an_earlier_term_commits_nothing():
    cluster = Cluster.led_by_1(5)
    cluster.split({1, 2})
    cluster.hold = lambda packet: packet.sender == 2
    cluster.propose(1, *numbered(3))
    old_acks = cluster.release()
    cluster.split({3, 4, 5})
    cluster.elect(3)
    cluster.split({1, 3, 4, 5})
    cluster.run(0.5)
    cluster.kill(3)
    cluster.elect(1)
    cluster.split({1, 4})
    cluster.propose(1, b"x")
    cluster.run(1)
    assert [packet.message.ack.matched_index for packet in old_acks] == [5]
    assert len(cluster.stores[1].load().entries) + 1 == 5
    cluster.deliver(*old_acks)
    assert cluster[1].status.leading
    assert cluster.history == []


def test_a_repeated_vote_counts_once():
    cluster = Cluster(5)
    cluster.hold = lambda packet: packet.kind == "vote" and not packet.message.vote.pre_vote
    cluster.start(*cluster.ids)
    cluster.run_until(lambda: cluster.held)
    first, second, *_ = cluster.release()
    cluster.deliver(first, first, first)
    assert cluster[first.to].status.leader is None
    cluster.deliver(second)
    assert cluster[first.to].status.leader == first.to


@pytest.mark.parametrize("fault", ["lost", "repeated", "damaged"])
def test_a_snapshot_is_installed_only_when_whole(fault):
    cluster = deposed_leader_behind_a_snapshot()
    cluster.split({1, 2})
    cluster.hold = lambda packet: packet.message.snapshot_chunk.offset == 20
    cluster.run_until(lambda: cluster.held)
    chunk = cluster.release()[0]
    damaged = Packet(chunk.sender, chunk.to, chunk.data.replace(b"payload", b"PAYLOAD"))
    assert damaged != chunk
    cluster.deliver(*{"lost": [], "repeated": [chunk, chunk], "damaged": [damaged]}[fault])
    assert cluster[1].restores == 0
    cluster.converge_on(*numbered(8))


def test_a_snapshot_that_cannot_be_restored_stops_the_voter_and_is_not_acknowledged():
    cluster = deposed_leader_behind_a_snapshot()
    cluster.failure_expected = True
    cluster[1].restore = lambda data: 1 / 0
    cluster.split({1, 2})
    cluster.propose(2, b"x")
    cluster.run(1)
    assert [type(error) for error in cluster[1].errors] == [ZeroDivisionError]
    assert cluster.history == numbered(8)


def test_a_sole_voter_restarts_from_its_snapshot_and_log():
    cluster = Cluster.led_by_1(1, compact_after_entries=4)
    cluster.commit(*numbered(9))
    assert cluster.stored(1) == numbered(9)[-2:]
    cluster.restart(1)
    assert cluster[1].status.leading
    assert (cluster[1].restores, cluster[1].applied) == (1, numbered(9))


def test_large_payloads_compact_the_log_and_travel_in_bounded_messages():
    cluster = Cluster.led_by_1()
    cluster.split({1, 2})
    payloads = [bytes([65 + n]) * MAX_PAYLOAD_BYTES for n in range(3)]
    cluster.propose(1, *payloads)
    assert cluster.stored(1) == []
    cluster.converge_on(*payloads)
    assert cluster[3].restores == 1
    with pytest.raises(ValueError, match="over the limit"):
        cluster[1].member.propose(bytes(MAX_PAYLOAD_BYTES + 1))


def test_a_commit_takes_one_round_trip_and_no_tick_of_the_clock():
    cluster = Cluster.led_by_1()
    cluster[1].member.propose(b"x")
    cluster.tick(1)
    (ack,) = cluster.answers(cluster.in_flight.pop())
    cluster.deliver(ack)
    assert cluster[1].applied == [b"x"]
    cluster.settle()
    assert cluster[2].applied == cluster[3].applied == [b"x"]


def test_a_proposal_to_a_follower_is_dropped_and_never_surfaces_later():
    cluster = Cluster.led_by_1()
    cluster[2].member.propose(b"old")
    cluster.tick(2)
    assert cluster.in_flight == []
    cluster.kill(1)
    cluster.elect(2)
    cluster.commit(b"new")
    cluster.converge_on(b"new")


def test_a_proposal_that_outlives_its_term_is_dropped():
    cluster = Cluster.led_by_1()
    incarnation = cluster.stores[1].load().state.incarnation
    member = cluster[1].member
    member.propose(b"decided in term 1")
    member.receive(2, cluster.compose(2, 1, probe={"wants_new_term": True}).data)
    member.receive(2, cluster.compose(2, 1, term=2, vote={"candidate": incarnation}).data)
    cluster.tick(1)
    assert (cluster[1].status.term, cluster[1].status.leader) == (2, 1)
    assert cluster.stored(1) == []


def test_an_entry_may_commit_after_its_leader_has_died():
    cluster = Cluster.led_by_1()
    cluster.lose = lambda packet: packet.to != 3
    cluster.propose(1, b"x")
    assert cluster.history == []
    cluster.kill(1)
    cluster.converge_on(b"x")


def test_a_state_machine_that_raises_stops_its_voter_and_is_not_called_again():
    cluster = Cluster.led_by_1()
    cluster.failure_expected = True
    calls = []
    cluster[1].apply = lambda payload: calls.append(payload) or 1 / 0
    cluster.propose(1, b"x")
    cluster.run_until(lambda: cluster[2].applied == cluster[3].applied == [b"x"])
    assert calls == [b"x"]
    assert [type(error) for error in cluster[1].errors] == [ZeroDivisionError]


def test_a_listener_that_raises_never_makes_a_payload_apply_twice():
    cluster = Cluster.led_by_1()
    cluster.failure_expected = True
    cluster.hold = lambda packet: packet.sender == 2 and cluster[2].applied and 1 / 0
    cluster.commit(b"x")
    cluster.run(1)
    assert cluster[2].applied == [b"x"]
    assert [type(error) for error in cluster[2].errors] == [ZeroDivisionError]


def test_a_follower_with_a_full_disk_follows_but_neither_acknowledges_nor_votes():
    cluster = Cluster.led_by_1()
    cluster.stores[2].full = True
    cluster.commit(b"x")
    cluster.run_until(lambda: cluster[2].applied == [b"x"])
    cluster.kill(3)
    cluster.propose(1, b"y")
    cluster.run(5)
    assert cluster.history == [b"x"]
    assert not cluster.grants_vote(2, candidate=1, term=9)
    cluster.stores[2].full = False
    cluster.converge_on(b"x", b"y")


def test_a_leader_with_a_full_disk_makes_way():
    cluster = Cluster.led_by_1()
    cluster.stores[1].full = True
    cluster.propose(1, b"lost")
    cluster.run_until(lambda: cluster.leader() in (2, 3))
    cluster.commit(b"x")
    cluster.converge_on(b"x")


def test_a_sole_voter_starts_on_a_full_disk_and_resumes_by_itself():
    cluster = Cluster.led_by_1(1)
    cluster.commit(b"x")
    cluster.stores[1].full = True
    cluster.restart(1)
    assert cluster[1].status.leading
    cluster.propose(1, b"lost")
    assert cluster[1].applied == [b"x"]
    cluster.stores[1].full = False
    cluster.run(1)
    cluster.commit(b"y")
    assert cluster.stored(1) == [b"x", b"y"]


def test_a_sole_voter_applies_an_entry_only_once_the_disk_has_taken_it():
    cluster = Cluster.led_by_1(1)
    cluster.stores[1].full = True
    cluster.propose(1, b"x")
    cluster.run(2)
    assert cluster[1].applied == []
    cluster.stores[1].full = False
    cluster.converge_on(b"x")


def test_a_snapshot_that_does_not_fit_holds_up_no_commit():
    cluster = Cluster.led_by_1(1, compact_after_entries=3)
    store, snapshot = cluster.stores[1], cluster[1].snapshot
    cluster[1].snapshot = lambda: setattr(store, "full", True) or snapshot()
    cluster.commit(b"a", b"b")
    assert store.full
    store.full, cluster[1].snapshot = False, snapshot
    cluster.commit(b"c")
    assert cluster.stored(1) == [b"a", b"b", b"c"]
    cluster.run_until(lambda: cluster.stored(1) == [], within=60)
