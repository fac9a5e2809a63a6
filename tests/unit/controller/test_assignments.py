import pytest

from skidway.coordinator.controller.plans import DEFAULT_THROTTLE
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code
from tests.unit.controller.office import Office
from tests.unit.controller.test_moves import catch_up


def rows(*lists):
    return [pb.Assignment(replicas=nodes) for nodes in lists]


def create(office, *lists, **fields):
    return office.create(partitions=len(lists), replicas=len(lists[0]), assignments=rows(*lists), **fields)


def reassign(office, targets, **fields):
    wanted = [{"topic_id": office.topic.id, "partition": p, "replicas": nodes} for p, nodes in targets.items()]
    return office.ask(reassign=pb.Reassign(partitions=wanted, **fields))


def elect(office, *partitions, unclean=False):
    named = [{"topic_id": office.topic.id, "partition": p} for p in partitions]
    assert office.ask(elect_leaders=pb.ElectLeaders(unclean=unclean, partitions=named)).code is None


def layout(office):
    return [p.replicas for p in office.topic.partitions]


def test_new_partitions_get_the_replicas_and_leaders_that_are_named():
    office = Office()
    assert create(office, [3, 1], [3, 2]).code is None
    assert office.ask(alter_topic=pb.AlterTopic(name="t", assignments=rows([2, 1]))).code is None
    assert layout(office) == [(3, 1), (3, 2), (2, 1)]
    assert [p.leader for p in office.topic.partitions] == [3, 3, 2]


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ([], "has no replicas"),
        ([1, 9], "names broker 9, and the brokers are [1, 2, 3, 4, 5]"),
        ([1, 1], "names broker 1 twice"),
        ([1], "has 1 replica(s), and the topic has 2"),
        ([1, 5], "names broker 5, which is being drained"),
        ([3, 4], "names only brokers that are down"),
    ],
)
def test_a_wrong_assignment_is_refused_with_its_reason(second, reason):
    office = Office(5)
    office.kill(3, 4)
    office.ask(move=pb.Move(drain=5))
    refused = create(office, [1, 2], second)
    assert (refused.code, f"partition 1 of 't' {reason}" in refused.message) == (Code.INVALID_ASSIGNMENT, True)
    assert create(office, [3, 2]).code is None
    assert office.ask(alter_topic=pb.AlterTopic(name="t", assignments=rows(second))).message == refused.message
    assert (layout(office), office.partition.leader) == ([(3, 2)], 2)


def test_only_the_named_partitions_move_and_one_wrong_target_moves_none():
    office = Office(4)
    create(office, [1, 2], [1, 2], [1, 2])
    assert reassign(office, {0: [3, 4], 1: [3, 9]}).code is Code.INVALID_ASSIGNMENT
    assert office.image.moving() == []
    reassign(office, {0: [3, 4], 2: [2, 1]})
    assert layout(office) == [(1, 2, 3, 4), (1, 2), (2, 1)]
    catch_up(office)
    assert [(p.replicas, p.leader) for p in office.topic.partitions] == [((3, 4), 3), ((1, 2), 1), ((2, 1), 2)]


def test_one_move_is_cancelled_or_redirected_while_the_others_go_on():
    office = Office(4)
    create(office, [1], [1], [1])
    reassign(office, {0: [2], 1: [2], 2: [2]})
    reassign(office, {0: [], 1: [3]})
    assert [p.target for p in office.topic.partitions] == [(), (3,), (2,)]
    catch_up(office)
    assert reassign(office, {2: []}).code is None
    assert layout(office) == [(1,), (3,), (2,)]


def test_a_move_cannot_take_a_partition_below_its_minimum_in_sync():
    office = Office()
    create(office, [1, 2, 3], settings={"min.insync.replicas": "2"})
    assert "min.insync.replicas=2" in reassign(office, {0: [1]}).message
    assert reassign(office, {0: [3, 1]}).code is None
    assert layout(office) == [(3, 1)]


def test_a_standing_throttle_holds_for_moves_that_name_none():
    office = Office()
    create(office, [1])

    def throttle_of_a_move(**fields):
        reassign(office, {0: []})
        reassign(office, {0: [2]}, **fields)
        return office.image.move_throttle

    office.ask(set_throttle=pb.SetThrottle(rate=1000))
    assert [throttle_of_a_move(), throttle_of_a_move(throttle=0), throttle_of_a_move()] == [1000, 0, 1000]
    office.ask(set_throttle=pb.SetThrottle(rate=5))
    assert office.image.move_throttle == 5
    office.ask(set_throttle=pb.SetThrottle(rate=0))
    assert [office.image.move_throttle, throttle_of_a_move()] == [DEFAULT_THROTTLE] * 2


def test_a_preferred_election_takes_only_a_replica_that_is_in_sync():
    office = Office()
    create(office, [1, 2], [1, 2])
    office.kill(1)
    office.start(1)
    elect(office, 0)
    assert office.partition.leader == 2
    office.propose([1, 2])
    elect(office, 1)
    assert office.partition.leader == 2
    elect(office, 0)
    assert office.partition.leader == 1


def test_an_unclean_election_waits_to_hear_the_live_replicas_and_leaves_other_partitions_alone():
    office = Office()
    create(office, [1, 2], [1, 2])
    office.kill(2)
    office.kill(1)
    office.start(2)
    elect(office, 0, unclean=True)
    assert office.partition.leader is None
    office.report_end(2, 0, 5)
    elect(office, 1, unclean=True)
    assert office.partition.leader is None
    elect(office, 0, unclean=True)
    assert [p.leader for p in office.topic.partitions] == [2, None]
