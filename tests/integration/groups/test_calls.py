import time

import grpc

from skidway.v1 import admin_pb2, errors_pb2, group_pb2
from tests.integration.broker.serving import reason
from tests.integration.groups.stubs import Member, eventually, refused

LONG_SESSION = {"session_timeout_ms": 600_000}


def test_a_waiting_heartbeat_returns_as_soon_as_partitions_move(brokers, name):
    brokers[0].create(name, 2)
    x, y = Member(brokers[0], name, name, **LONG_SESSION), Member(brokers[1], name, name, **LONG_SESSION)
    assert x.beat() == [0, 1]

    def wait(member):
        return member.stubs.groups.Heartbeat.future(member.request(max_wait_ms=100_000), timeout=250)

    waiting = wait(x)
    assert (y.beat(), y.reply.more_coming) == ([], True)
    x.reply = waiting.result(timeout=30)
    assert x.partitions == [0]

    waiting = wait(y)
    x.commit({1: 7})
    x.beat()
    y.reply = waiting.result(timeout=30)
    assert [(given.partition, given.committed_offset) for given in y.reply.assignment] == [(1, 7)]
    assert [result.error.code for result in x.commit({0: 1, 1: 1}).results] == [0, errors_pb2.ERROR_CODE_FENCED_MEMBER]

    waiting = wait(y)
    x.beat(leave=True)
    assert len(waiting.result(timeout=30).assignment) == 2


def test_a_silent_member_loses_its_partitions_and_its_right_to_commit(brokers, name):
    brokers[0].create(name)
    x, y = Member(brokers[0], name, name, session_timeout_ms=500), Member(brokers[1], name, name)
    x.beat()
    eventually(lambda: y.beat(max_wait_ms=1000))
    y.commit({0: 50})
    with refused("FENCED_MEMBER"):
        x.commit({0: 20})
    with refused("GROUP_NOT_EMPTY"):
        brokers[2].commit(name, name, {0: 20})
    assert brokers[2].commits(name) == {0: 50}


def test_only_the_coordinator_answers_a_call_that_may_not_be_forwarded(brokers, name):
    brokers[0].create(name)
    brokers[0].commit(name, name, {0: 0})
    answers = {}
    for node_id, stubs in enumerate(brokers, 1):
        try:
            stubs.commit(name, name, {0: 0}, leader_only=True)
        except grpc.RpcError as error:
            answers[node_id] = reason(error)
    coordinator = brokers[0].describe(name).group.coordinator
    assert answers == {node_id: "NOT_COORDINATOR" for node_id in (1, 2, 3) if node_id != coordinator}


def test_commits_go_with_their_topic(brokers, name):
    brokers[0].create(name)
    brokers[0].commit(name, name, {0: 5})
    brokers[0].admin.DeleteTopic(admin_pb2.DeleteTopicRequest(name=name))
    brokers[0].create(name)
    assert brokers[1].commits(name) == {}


def test_describe_gives_owner_offsets_and_lag(brokers, name):
    brokers[0].create(name, 3)
    hour_ago = int(time.time() * 1000) - 3_600_000
    brokers[0].produce(name, 0, [b"old"] * 4, timestamp_ms=hour_ago - 3_600_000)
    brokers[0].produce(name, 0, [b"new"] * 6, timestamp_ms=hour_ago)
    member = Member(brokers[0], name, name, client_name="me")
    member.beat()
    member.commit({0: 4, 2: 9})
    member.beat(current_offset=6)
    for stubs in brokers:
        reply = stubs.describe(name)
        assert (reply.group.state, reply.members[0].client_name) == (admin_pb2.GROUP_STATE_STABLE, "me")
        behind, idle, beyond = reply.partitions
        assert (behind.member_id, behind.current_offset, behind.committed_offset) == (member.id, 6, 4)
        assert (behind.high_watermark, behind.log_end_offset, behind.lag) == (10, 10, 6)
        assert 3600 <= behind.lag_seconds < 4000
        assert (idle.HasField("committed_offset"), idle.HasField("lag_seconds"), idle.lag) == (False, True, 0)
        assert beyond.error.code == errors_pb2.ERROR_CODE_OFFSET_OUT_OF_RANGE


def test_seek_moves_all_the_commits_or_none(brokers, name):
    a, b, c = brokers
    a.create(name, 2)
    second = int(time.time() * 1000) - 60_000
    for timestamp_ms in (second - 1000, second, second + 1000):
        a.produce(name, 0, [b"v"], timestamp_ms=timestamp_ms)
    assert a.seek(name, name, edge=group_pb2.EDGE_LATEST) == {0: 3, 1: 0} == b.commits(name)
    assert b.seek(name, name, timestamp_ms=second - 1) == {0: 1, 1: 0} == c.commits(name)
    assert c.seek(name, name, timestamp_ms=second + 5000, dry_run=True) == {0: 3, 1: 0}
    with refused("OFFSET_OUT_OF_RANGE", "partition 1"):
        a.seek(name, name, offset=2)
    with refused("UNKNOWN_PARTITION"):
        a.seek(name, name, offset=0, partitions=[0, 2])
    with refused("INVALID_ARGUMENT", "no target"):
        a.seek(name, name)
    assert a.commits(name) == {0: 1, 1: 0}
    assert b.seek(name, name, offset=2, partitions=[0]) == {0: 2}

    Member(a, name, name).beat()
    with refused("GROUP_NOT_EMPTY"):
        c.seek(name, name, edge=group_pb2.EDGE_EARLIEST)
    request = admin_pb2.SeekGroupRequest(name=name, topic=name, edge=group_pb2.EDGE_EARLIEST, dry_run=True)
    assert [(r.old_offset, r.new_offset) for r in c.admin.SeekGroup(request).results] == [(2, 0), (0, 0)]


def test_groups_are_listed_from_every_coordinator_and_can_be_deleted(brokers, name):
    brokers[0].create(name)
    names = [f"{name} / número {index}" for index in range(30)]
    for group in names:
        brokers[0].commit(group, name, {0: 0})
    brokers[1].admin.DeleteGroup(admin_pb2.DeleteGroupRequest(name=names[0]))
    with refused("UNKNOWN_GROUP"):
        brokers[2].describe(names[0])
    listed = [g for g in brokers[2].admin.ListGroups(admin_pb2.ListGroupsRequest()).groups if g.topics == [name]]
    assert [group.name for group in listed] == sorted(names[1:])
    assert len({group.coordinator for group in listed}) > 1


def test_commits_keep_their_metadata_and_can_be_read_by_topic(brokers, name):
    topics = [f"{name}-{index}" for index in range(2)]
    for topic in topics:
        brokers[0].create(topic, 1)
    offsets = [group_pb2.CommittedOffset(topic=topic, offset=1, metadata="m" * 4096) for topic in topics]
    brokers[0].groups.Commit(group_pb2.CommitRequest(group=name, offsets=offsets))
    (stored,) = brokers[1].groups.ListCommits(group_pb2.ListCommitsRequest(group=name, topics=topics[1:])).offsets
    assert (stored.topic, stored.metadata) == (topics[1], "m" * 4096)
