import pytest

from skidway.coordinator.groups import PROBE, Offset, Shard, TopicShape
from skidway.coordinator.state_machine import StateRecord
from skidway.wire.errors import Code
from tests.unit.groups.harness import GROUP, Client, Coordinator, refused


def live_keys(coordinator):
    return [key for key, value in dict(coordinator.log).items() if value is not None]


def test_a_commit_may_move_backwards_and_is_where_the_next_member_starts():
    coordinator = Coordinator(t=2)
    coordinator.commit(("t", 0, 20))
    coordinator.commit(("t", 0, 10))
    assert [given.committed_offset for given in Client(coordinator, "x").beat().partitions] == [10, None]


@pytest.mark.parametrize("compacted", [False, True])
def test_a_commit_outlasts_its_coordinator_and_a_month_of_idleness(compacted):
    coordinator = Coordinator(t=1)
    x = Client(coordinator, "x")
    x.beat()
    x.commit(("t", 0, 10, "", "note", 4))
    coordinator.advance(31 * 86400)
    coordinator.fail_over(compacted=compacted)
    coordinator.advance(31 * 86400)
    assert coordinator.shard.commits(GROUP) == [Offset("t", 0, 10, "id-t", "note", 4)]


@pytest.mark.parametrize("noticed", [False, True])
def test_a_topic_created_again_has_no_commits(noticed):
    coordinator = Coordinator(t=1, u=1)
    coordinator.commit(("t", 0, 10), ("u", 0, 3))
    if noticed:
        coordinator.set_topic("t", TopicShape("new", 1))
    else:
        coordinator.topics = {**coordinator.topics, "t": TopicShape("new", 1)}
        coordinator.fail_over()
    assert coordinator.commits() == {("u", 0): 3}
    assert len(live_keys(coordinator)) == 1


def test_outsiders_may_commit_and_delete_only_while_no_member_is_live():
    coordinator = Coordinator(t=1)
    x = Client(coordinator, "x", instance_id="a")
    x.beat()
    with refused(Code.GROUP_NOT_EMPTY, "stop its consumers"):
        coordinator.commit(("t", 0, 1))
    with refused(Code.GROUP_NOT_EMPTY):
        coordinator.shard.delete(GROUP)
    x.leave()
    assert coordinator.commit(("t", 0, 1)) == [None]
    coordinator.shard.delete(GROUP)
    coordinator.flush()
    assert live_keys(coordinator) == []
    with refused(Code.UNKNOWN_GROUP):
        coordinator.shard.describe(GROUP)


def test_each_bad_offset_is_refused_alone_unless_the_commit_must_be_whole():
    coordinator = Coordinator(t=1)
    offsets = [("t", 0, 4), ("nope", 0, 1), ("t", 1, 1), ("t", 0, -1), ("t", 0, 1, "", "m" * 4097)]
    with refused(Code.UNKNOWN_TOPIC):
        coordinator.shard.commit(GROUP, "", 0, [Offset(*offset) for offset in offsets], 0, whole=True)
    assert coordinator.commits() == {}
    codes = [None, Code.UNKNOWN_TOPIC, Code.UNKNOWN_PARTITION, Code.INVALID_ARGUMENT, Code.LIMIT_EXCEEDED]
    assert coordinator.commit(*offsets) == codes
    assert coordinator.commits() == {("t", 0): 4}


def test_the_stored_form_never_changes():
    coordinator = Coordinator(t=1)
    x = Client(coordinator, "x")
    x.beat()
    x.commit(("t", 0, 10))
    assert [(key.hex(), value.hex()) for key, value in (*coordinator.log[-2:], PROBE)] == [
        ("010a01671a0178", "01080110021a017430904e38e0a7124a0f0a0469642d741201001a0102220100"),
        ("010a016712060a0469642d74", "01080a100120e807"),
        ("012001", "01"),
    ]


@pytest.mark.parametrize(
    ("record", "code", "says"),
    [
        (StateRecord(b"\x02anything", b"\x01"), Code.INTERNAL, "upgrade"),
        (StateRecord(PROBE.key, b"\x02"), Code.INTERNAL, "format 2"),
        (StateRecord(b"", b""), Code.LOG_DAMAGED, "no format version"),
        (StateRecord(b"\x01\xff", None), Code.LOG_DAMAGED, "cannot be decoded"),
    ],
)
def test_an_unreadable_record_stops_the_load_rather_than_lose_a_commit(record, code, says):
    with refused(code, says):
        Shard().replay(record)
